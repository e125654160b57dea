//! JSON content under a schema.

use serde_json::{Map, Value, json};

use super::formats::create_tokenizer;
use super::support::{TestGrammar, create_schema_spec, load_schema_cases};
use crate::support::{BYTE_LEVEL_FIXTURE, load_tokenizer};

fn compile_schema(schema: &Value, is_strict: bool) -> TestGrammar {
    TestGrammar::new(create_schema_spec(schema, is_strict), &create_tokenizer())
}

#[track_caller]
fn assert_language(grammar: &TestGrammar, accepted_texts: &[&str], rejected_texts: &[&str]) {
    accepted_texts.iter().for_each(|text| assert!(grammar.accepts(text), "{text} is rejected"));
    rejected_texts.iter().for_each(|text| assert!(!grammar.accepts(text), "{text} is accepted"));
}

#[test]
fn non_strict_grammar_agrees_with_jsonschema() {
    for case in load_schema_cases() {
        let grammar = compile_schema(&case.schema, false);
        assert!(!case.valid.is_empty() && !case.invalid.is_empty(), "{}", case.name);
        for instance in &case.valid {
            assert_language(&grammar, &[&format!("{instance}"), &format!("{instance:#}")], &[]);
        }
        for instance in &case.invalid {
            assert!(!grammar.accepts(&instance.to_string()), "{}: {instance}", case.name);
        }
    }
}

#[test]
fn strict_grammar_rejects_invalid_instances_or_names_a_keyword() {
    let tokenizer = load_tokenizer(BYTE_LEVEL_FIXTURE);
    for case in load_schema_cases() {
        match TestGrammar::try_new(create_schema_spec(&case.schema, true), &tokenizer) {
            Ok(grammar) => {
                assert_eq!(case.skipped_keywords, [""; 0], "{}", case.name);
                assert!(grammar.accepts(&case.valid[0].to_string()), "{}", case.name);
                assert!(!case.invalid.iter().any(|instance| grammar.accepts(&instance.to_string())), "{}", case.name);
            }
            Err(error) => {
                let is_named = |keyword| error.to_string().contains(&format!("keyword {keyword} "));
                assert!(case.skipped_keywords.iter().any(is_named), "{}: {error}", case.name);
            }
        }
    }
}

#[test]
fn unenforceable_keyword_is_skipped_alone_unless_strict() {
    let tokenizer = create_tokenizer();
    for (keyword, value) in [
        ("pattern", json!(r"^(?!\.$)[0-9]*$")),
        ("pattern", json!(r"(a)\1")),
        ("pattern", json!(r"\bword\b")),
        ("format", json!("path")),
        ("minLength", json!("3")),
        ("$ref", json!("other.json")),
        ("$ref", json!("#/$defs/missing")),
        ("type", json!("str")),
        ("oneOf", json!([{ "maxLength": 5 }, { "minLength": 0 }])),
        ("maximum", json!(1e300)),
        ("multipleOf", json!(0.123456789)),
        ("required", json!(true)),
        ("contains", json!({ "const": 1 })),
        ("patternProperties", json!({ "(?=a)": {} })),
    ] {
        let mut property = json!({ "maxLength": 3, "minimum": 0, "additionalProperties": false });
        property[keyword] = value;
        let schema =
            json!({ "properties": { "count": { "type": "integer" }, "value": property }, "required": ["count"] });

        let grammar = TestGrammar::new(create_schema_spec(&schema, false), &tokenizer);
        let rejected_texts =
            [r#"{"value":"abc"}"#, r#"{"count":"1"}"#, r#"{"count":1,"value":"abcd"}"#, r#"{"count":1,"value":-1}"#];
        assert_language(&grammar, &[r#"{"value":"abc","count":1}"#], &rejected_texts);
        assert_eq!(grammar.accepts(r#"{"count":1,"value":{"a":1}}"#), keyword == "patternProperties");

        let error = TestGrammar::try_new(create_schema_spec(&schema, true), &tokenizer).err().unwrap();
        assert!(error.to_string().contains(&format!("keyword {keyword} ")), "{error}");
    }
}

#[test]
fn strict_schema_orders_only_its_required_properties_and_has_one_line() {
    let schema = json!({ "properties": { "a": {}, "b": {}, "c": {} }, "required": ["c", "b"], "type": "object" });
    let common_texts = [r#"{"b":1,"c":2,"a":3}"#, r#"{"b": 1, "a": 3, "c": 2}"#, r#"{"d":0,"b":1,"c":2}"#];
    let non_strict_texts = [r#"{"c":2,"b":1}"#, "{\n\"b\":1,\"c\":2}"];
    let invalid_texts =
        [r#"{"b":1}"#, r#"{"b":1,"c":2,"b":1}"#, r#"{"a":1,"b":1,"c":2,"\u0061":1}"#, r#" {"b":1,"c":2}"#];

    assert_language(&compile_schema(&schema, true), &common_texts, &[&invalid_texts[..], &non_strict_texts].concat());
    assert_language(&compile_schema(&schema, false), &[&common_texts[..], &non_strict_texts].concat(), &invalid_texts);
}

#[test]
fn required_property_is_forced_after_seven_undeclared_ones() {
    let grammar = compile_schema(&json!({ "type": "object", "required": ["key"] }), false);
    let write_object = |before_count: usize, after_count: usize| {
        format!(r#"{{{}"key":1{}}}"#, r#""a":1,"#.repeat(before_count), r#","b":1"#.repeat(after_count))
    };
    assert!(grammar.accepts(&write_object(7, 20)) && !grammar.accepts(&write_object(8, 0)));
}

#[test]
fn wide_object_keeps_any_order_and_its_required_properties() {
    let write_object = |indices: &[usize]| {
        format!("{{{}}}", Vec::from_iter(indices.iter().map(|index| format!(r#""p{index}":1"#))).join(","))
    };
    for (property_count, required_count) in [(64, 0), (64, 64), (64, 20), (500, 20), (200, 200)] {
        let names = Vec::from_iter((0..property_count).map(|index| format!("p{index}")));
        let properties = Map::from_iter(names.iter().map(|name| (name.clone(), json!({ "const": 1 }))));
        let schema =
            json!({ "properties": properties, "required": names[..required_count], "additionalProperties": false });
        let grammar = compile_schema(&schema, false);

        // Past the 64 bits of state, the last required properties keep their relative order.
        let mut indices = Vec::from_iter((0..property_count).rev());
        if required_count > 64 {
            indices[..property_count - 56].reverse();
        }
        assert!(grammar.accepts(&write_object(&indices)), "{property_count} properties");
        for index in [0, 19, 63] {
            assert!(!grammar.accepts(&write_object(&[&indices[..], &[index]].concat())), "{index} is repeated");
            let others = Vec::from_iter(indices.iter().copied().filter(|&other| other != index));
            assert_eq!(grammar.accepts(&write_object(&others)), index >= required_count, "{index} is missing");
        }
    }
}

#[test]
fn pattern_keeps_a_repetition_of_a_repetition() {
    let grammar = compile_schema(&json!({ "type": "string", "pattern": r"^a(\d+)?(?:b{2})?$" }), true);
    assert_language(&grammar, &[r#""a""#, r#""a12""#, r#""abb""#], &[r#""ab""#, r#""a1bbb""#]);
}

#[test]
fn bounded_number_allows_an_exponent_exactly_within_its_bounds() {
    let mantissas = ["1", "2.4", "2.5", "2.51", "9.9", "-1", "-2.5", "-3"];
    let exponents = ["e-12", "e-05", "E-3", "e-1", "e0", "e+2", "e3"];
    for (minimum, maximum) in [(0.0, 1.0), (0.0025, 250.0), (-0.25, 0.0), (-2500.0, 2.5), (2.4, 9.9)] {
        let schema = json!({ "type": "number", "exclusiveMinimum": minimum, "maximum": maximum });
        let grammar = compile_schema(&schema, true);
        for text in mantissas.iter().flat_map(|mantissa| exponents.map(|exponent| format!("{mantissa}{exponent}"))) {
            let number = text.parse::<f64>().unwrap();
            assert_eq!(grammar.accepts(&text), minimum < number && number <= maximum, "{text} in {schema}");
        }
    }
}

#[test]
fn random_walks_end_in_json_and_never_reach_a_dead_end() {
    /// The only ways to end the strings and keys that have a pattern.
    const PATTERN_SUFFIXES: [&str; 2] = ["y\"", ".rs\""];
    for case in load_schema_cases() {
        let grammar = compile_schema(&case.schema, false);
        for seed in 0..8 {
            let content = grammar.parse(&grammar.walk_randomly(seed, &PATTERN_SUFFIXES)).content;
            assert!(serde_json::from_str::<serde::de::IgnoredAny>(&content).is_ok(), "{}: {content}", case.name);
        }
    }
}
