//! Tests that every command decodes its text input in the same way.

use std::fs::File;

use super::{CommandExt, build_command};
use crate::fanout::get_fanout_fixture_path;
use crate::fixtures::{TestDirectory, get_fixture_path};

const MODEL: &str = "qwen3-modelopt-nvfp4";
const TEXT: &str = "Caf\u{e9}\nbird\n";

/// Encodes `text` as Windows PowerShell's `>` does.
fn encode_utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn utf16_prompt_chat_and_model_files_equal_their_utf8_forms() {
    let utf8_model = TestDirectory::from_fixture(MODEL).with_file("input.txt", TEXT);
    let mut utf16_model = TestDirectory::from_fixture(MODEL);
    for name in ["input.txt", "config.json", "tokenizer.json", "tokenizer_config.json"] {
        utf16_model = utf16_model.with_file(name, encode_utf16(str::from_utf8(&utf8_model.read_file(name)).unwrap()));
    }

    let [expected, actual] = [utf8_model, utf16_model].map(|model| {
        let input_path = model.join("input.txt");
        let answer = build_command("run @ -n 8 -f @", &[model.path(), &input_path]).read_stdout();
        let chat = build_command("run @ -n 8", &[model.path()]).stdin(File::open(input_path).unwrap()).read_stdout();
        [answer, chat]
    });
    assert_eq!(actual, expected);
}

#[test]
fn every_text_input_rejects_other_encodings_with_the_line() {
    let model = TestDirectory::from_fixture(MODEL);
    let float_model = TestDirectory::from_fixture("qwen3-bf16");
    let bit1_model = get_fixture_path("bit1/whole-words.bin");
    let encoder = get_fanout_fixture_path("bert");
    let directory = TestDirectory::empty();
    let input = directory.join("input.txt");
    let output = directory.join("output");

    let unmarked_utf16 = &encode_utf16(TEXT)[2..];
    for (bytes, expected) in [(&b"a\nCaf\xE9\n"[..], "line 2 is not valid UTF-8"), (unmarked_utf16, "line 1 has a NUL")]
    {
        std::fs::write(&input, bytes).unwrap();
        let mut commands = vec![
            build_command("run @ -f @", &[model.path(), &input]),
            build_command("eval @ --text @", &[model.path(), &input]),
            build_command("eval @ --text @", &[&bit1_model, &input]),
            build_command("quantize @ --calibrate @ -o @", &[float_model.path(), &input, &output]),
            build_command("fanout embed @ -o @ --encoder @", &[&input, &output, &encoder]),
        ];
        if cfg!(feature = "train") {
            commands.push(build_command("bit1 train @ -o @", &[&input, &output]));
            commands.push(build_command("fanout train @ -o @", &[&input, &output]));
        }
        for command in &mut commands {
            command.assert_fails_with(&format!("input.txt: {expected}"));
        }
        build_command("run @ -n 1", &[model.path()])
            .stdin(File::open(&input).unwrap())
            .assert_fails_with(&format!("standard input: {expected}"));
    }
}
