//! Tests of reading a corpus.

use lowbit::Result;
use lowbit::fanout::read_documents;

use crate::fixtures::TestDirectory;
use crate::support::assert_error_contains;

fn parse_corpus(file_name: &str, contents: &str, column: Option<&str>) -> Result<Vec<String>> {
    let directory = TestDirectory::empty().with_file(file_name, contents);
    read_documents(directory.join(file_name).as_ref(), column).map(|corpus| corpus.texts)
}

#[test]
fn all_file_formats_give_the_same_documents() {
    for (file_name, contents) in [
        ("a.txt", "one, two\nthree; \"4\""),
        ("a", "\u{feff} one, two \r\nthree; \"4\"\r\n"),
        ("a.jsonl", "\"one, two\"\n\n{\"id\": 1, \"Text\": \"three; \\\"4\\\"\"}\n"),
        ("a.json", "[\n  \"one, two\",\n  {\n    \"text\": \"three; \\\"4\\\"\"\n  }\n]\n"),
        ("a.json", "{\n  \"text\": \"one, two\"\n}\n{\n  \"text\": \"three; \\\"4\\\"\"\n}"),
        ("a.csv", "id,text\n1,\"one, two\"\n2,\"three; \"\"4\"\"\"\n"),
        ("a.CSV", "\u{feff}sep=;\r\nText;\r\n;\r\nID; TEXT \r\n1;one, two\r\n\r\n2;\"three; \"\"4\"\"\"\r\n"),
        ("a.csv", "My notes, 2020\n\nbody|title\none, two|a\nthree; \"4\"|b"),
        ("a.tsv", "content\ttext\nx\tone, two\ny\tthree; \"4\""),
        ("a.csv", "text\n\"one, two\"\n\"three; \"\"4\"\"\""),
    ] {
        assert_eq!(parse_corpus(file_name, contents, None).unwrap(), ["one, two", "three; \"4\""], "{contents}");
    }
    assert_eq!(parse_corpus("a.csv", "text,Gloss\na,\"b\nc\"", Some("gloss")).unwrap(), ["b\nc"]);
}

#[test]
fn empty_records_keep_their_indices() {
    for (file_name, contents) in [
        ("a.txt", "\na\n \nb\n\n"),
        ("a.csv", "text\n\na\n\"\"\nb\n\n"),
        ("a.csv", "id;text\n1;\n2;a\n\n;\n4;b\n5; \n\n"),
        ("a.tsv", "text\tid\n\t1\na\t2\n\t\nb\t4\n\t5"),
        ("a.jsonl", "null\n\"a\"\n\n{\"text\": null}\n\"b\"\n\" \"\n\n"),
        ("a.json", "[null, \"a\", {\"text\": \"\"}, \"b\", \"\"]"),
    ] {
        assert_eq!(parse_corpus(file_name, contents, None).unwrap(), ["", "a", "", "b", ""], "{contents}");
    }
}

#[test]
fn unescaped_quotes_are_text() {
    for texts in [
        ["\"yes\" she said", "\"no\""],
        ["\"never closed", "b"],
        ["\"opened twice", "\"again"],
        ["a 12\" pipe", "\"no\""],
        ["\"opened here", "and closed by 12\""],
    ] {
        let [first, second] = texts;
        for contents in [format!("id\ttext\n1\t{first}\n2\t{second}\n"), format!("text\tid\n{first}\t1\n{second}\t2")] {
            assert_eq!(parse_corpus("a.tsv", &contents, None).unwrap(), texts);
        }
    }
    assert_eq!(parse_corpus("a.tsv", "text\n\"never closed\nb", None).unwrap(), ["\"never closed", "b"]);
    let texts = parse_corpus("a.csv", "id,text\n1,\"yes\" she said\n\"2\"a,\"b, c\" \n3,12\" pipe", None).unwrap();
    assert_eq!(texts, ["\"yes\" she said", "b, c", "12\" pipe"]);
}

#[test]
fn tsv_with_csv_quoting_is_unescaped() {
    // These are the outputs of Python's `csv.writer` with `dialect="excel-tab"`.
    for contents in [
        "id\ttext\r\n1\t\"\"\"yes\"\" she said\"\r\n2\t\"a\tb\nc\"\r\n",
        "\"id\"\t\"text\"\r\n\"1\"\t\"\"\"yes\"\" she said\"\r\n\"2\"\t\"a\tb\nc\"\r\n",
        "text\r\n\"\"\"yes\"\" she said\"\r\n\"a\tb\nc\"\r\n",
    ] {
        assert_eq!(parse_corpus("a.tsv", contents, None).unwrap(), ["\"yes\" she said", "a\tb\nc"], "{contents}");
    }
}

#[test]
fn directory_text_files_are_read_in_sorted_order() {
    let directory = TestDirectory::empty();
    std::fs::create_dir(directory.join("inner")).unwrap();
    let directory = directory
        .with_file("z.txt", "last\r\nfile\r\n")
        .with_file(".hidden", [0xFF])
        .with_file("b.PNG", [0x89])
        .with_file("c.zip", b"PK\x03\x04\0")
        .with_file("empty", "")
        .with_file("inner/a.md", "first")
        .with_file("utf16", b"\xFF\xFEa\0");

    let corpus = read_documents(directory.path().as_ref(), None).unwrap();
    assert_eq!(corpus.texts, ["", "first", "a", "last\nfile"]);
    assert_eq!(corpus.file_names, ["empty", "inner/a.md", "utf16", "z.txt"]);
}

#[test]
fn directory_text_file_in_another_encoding_is_not_skipped() {
    for (file_name, contents, expected) in [
        ("latin1", &b"a\ncaf\xE9"[..], "latin1: line 2 is not valid UTF-8"),
        ("utf16.txt", b"a\0b\0", "utf16.txt: line 1 has a NUL character"),
    ] {
        let directory = TestDirectory::empty().with_file(file_name, contents);
        assert_error_contains(read_documents(directory.path().as_ref(), None), expected);
    }
}

#[cfg(unix)]
#[test]
fn oversized_corpus_is_rejected_before_it_is_read() {
    // The file is sparse, and reading it would report its NUL bytes instead.
    let directory = TestDirectory::empty();
    std::fs::File::create(directory.join("a.txt")).unwrap().set_len((4 << 30) + 1).unwrap();
    assert_error_contains(read_documents(directory.join("a.txt").as_ref(), None), "the limit of 4096 MiB");
    assert_error_contains(read_documents(directory.path().as_ref(), None), "the limit of 4 GiB");
}

#[test]
fn ambiguous_or_malformed_files_are_rejected() {
    for (file_name, contents, expected) in [
        ("a.txt", "", "the file is empty"),
        ("a.txt", " \n\n", "it has no documents"),
        ("a.csv", "question,answer\na,b", "no unique text column among [\"question\", \"answer\"]"),
        ("a.csv", "body,content\na,b", "no unique text column"),
        ("a.csv", "text,Text\na,b", "no unique text column"),
        ("a.csv", "id,text\n1,one, two", "line 2 has 3 fields, but the header has 2"),
        ("a.csv", "id,text\n1,\"one\n2,two", "line 2 opens a quote"),
        ("a.csv", "id,text\n\n1,\"one\n2,\"two\n3,three", "line 3 opens a quote"),
        ("a.csv", "id,type,about\n1,text,a\n2,image,b", "no unique text column"),
        ("a.csv", "Content,,\nid,gloss,year\n1,a,2", "no unique text column"),
        ("a.jsonl", "\"a\"\nb", "line 2: invalid JSON"),
        ("a.json", "[\n\"a\",\n1\n]", "line 3: the value is neither a string nor an object"),
        ("a.json", "[\n\"a\",\n", "invalid JSON"),
        ("a.jsonl", "{\"text\": 1}", "\"text\" is not a string"),
    ] {
        assert_error_contains(parse_corpus(file_name, contents, None), expected);
    }
    assert_error_contains(parse_corpus("a.csv", "text\na", Some("gloss")), "no unique column \"gloss\"");
    assert_error_contains(parse_corpus("a.txt", "a", Some("gloss")), "have columns");
}
