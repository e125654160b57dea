//! Checks the grammar against `validation/tests` of the JSON Schema Test Suite, for draft 2020-12.

use std::fs;

use lowbit_formats::files::read_json;
use serde::Deserialize;
use serde_json::Value;

use super::formats::create_tokenizer;
use super::support::{TestGrammar, create_schema_spec};

const DRAFT: u32 = 2020;
/// This file's schemas switch keywords off through remote metaschemas.
const SKIPPED_FILE: &str = "vocabulary.json";
/// These groups also test leap seconds, IDNA, a host name's total length, and an exponent under `multipleOf`.
const UNSUPPORTED_GROUPS: [&str; 4] = [
    "validation of date-time strings",
    "validation of A-label (punycode) host names",
    "validation of host names",
    "multipleOf very small number",
];

#[derive(Deserialize)]
struct TestFile {
    tests: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    description: String,
    schema: Value,
    tests: Vec<Instance>,
    /// Drafts in ascending order, such as `6,<=2019`.
    compatibility: Option<String>,
    #[serde(default)]
    tags: Vec<String>,
}

impl Group {
    fn is_applicable(&self) -> bool {
        let mut is_compatible = true;
        for constraint in self.compatibility.iter().flat_map(|constraints| constraints.split(',')) {
            let (operator, draft) = constraint.split_at(constraint.find(char::is_numeric).unwrap());
            let draft = draft.parse::<u32>().unwrap();
            is_compatible = match operator {
                "<=" => DRAFT <= draft,
                "=" => DRAFT == draft,
                _ => DRAFT >= draft,
            };
            if DRAFT <= draft {
                break;
            }
        }
        is_compatible && !self.tags.iter().any(|tag| tag == "format-annotation")
    }
}

#[derive(Deserialize)]
struct Instance {
    data: Value,
    valid: bool,
}

#[test]
#[ignore = "needs LOWBIT_SCHEMA_DIRECTORY"]
fn grammar_agrees_with_the_json_schema_test_suite() {
    let directory = std::env::var("LOWBIT_SCHEMA_DIRECTORY").expect("LOWBIT_SCHEMA_DIRECTORY must name a directory");
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.is_file() && !path.ends_with(SKIPPED_FILE));
    let tokenizer = create_tokenizer();

    let mut valid_count = 0;
    let mut invalid_count = 0;
    let mut failures = Vec::new();
    for group in paths.iter().flat_map(|path| read_json::<TestFile>(path).unwrap().tests).filter(Group::is_applicable) {
        let compile = |is_strict| TestGrammar::try_new(create_schema_spec(&group.schema, is_strict), &tokenizer);
        let non_strict_grammar = compile(false);
        let strict_grammar = compile(true);
        for Instance { data, valid } in group.tests {
            let text = remove_zero_fractions(data).to_string();
            let is_correct = match (valid, &non_strict_grammar, &strict_grammar) {
                (true, grammar, _) => grammar.as_ref().is_ok_and(|grammar| grammar.accepts(&text)),
                (false, Ok(non_strict), Ok(strict)) => !non_strict.accepts(&text) && !strict.accepts(&text),
                (false, ..) => continue,
            };
            *if valid { &mut valid_count } else { &mut invalid_count } += 1;
            failures.extend((!is_correct).then(|| format!("{}: {text} has valid = {valid}", group.description)));
        }
    }
    println!("{valid_count} valid instances, and {invalid_count} invalid instances of enforceable schemas");
    println!("{} disagreements:\n{}", failures.len(), failures.join("\n"));
    failures.retain(|failure| !UNSUPPORTED_GROUPS.iter().any(|&group| failure.starts_with(group)));
    assert!(valid_count > 0 && failures.is_empty(), "{}", failures.join("\n"));
}

/// Writes 1.0 as 1, which is the only spelling of an integer that the grammar allows.
fn remove_zero_fractions(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(remove_zero_fractions).collect(),
        Value::Object(members) => members.into_iter().map(|(key, item)| (key, remove_zero_fractions(item))).collect(),
        Value::Number(number) if number.is_f64() => {
            number.as_f64().unwrap().to_string().parse::<i64>().map_or(Value::Number(number), Value::from)
        }
        _ => value,
    }
}
