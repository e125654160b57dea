//! Expands `$ref`, `allOf`, `anyOf` and `oneOf` to disjunctive normal form, and applies `type`, `enum` and `const`.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};

use lowbit_formats::Result;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::graph::GraphBuilder;
use super::reader::{Keywords, is_schema};
use crate::format::JsonType;

/// Two choices that apply to one value multiply. This is how many branches that may add to one node.
const MAX_PRODUCT_BRANCH_COUNT: usize = 256;

#[rustfmt::skip]
const SUPPORTED_KEYWORDS: [&str; 27] = [
    "$ref", "allOf", "anyOf", "oneOf", "type", "enum", "const",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
    "minLength", "maxLength", "pattern", "format",
    "items", "prefixItems", "additionalItems", "minItems", "maxItems",
    "properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties",
];

/// The other keywords that constrain a value. Anything in neither list is an annotation.
#[rustfmt::skip]
const UNSUPPORTED_KEYWORDS: [&str; 12] = [
    "$dynamicRef", "$recursiveRef", "not", "if",
    "contains", "uniqueItems", "unevaluatedItems",
    "propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties",
];

/// A condition on a value. Terms are equal if they refer to the same position in the schema document.
#[derive(Clone, Copy)]
pub struct Term<'a> {
    kind: TermKind,
    value: &'a Value,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TermKind {
    Schema,
    /// A schema without its `$ref`, `allOf`, `anyOf` and `oneOf`.
    LocalKeywords,
    /// Equality to a part of a `const` or an `enum`.
    Constant,
}

impl<'a> Term<'a> {
    pub fn from_schema(value: &'a Value) -> Self {
        Self { kind: TermKind::Schema, value }
    }

    pub fn from_constant(value: &'a Value) -> Self {
        Self { kind: TermKind::Constant, value }
    }

    /// Returns `None` for a schema that has only annotations, and the target of a schema that is only a reference.
    /// Their uses then share a node.
    pub fn simplify(self, root: &'a Value) -> Option<Self> {
        let (TermKind::Schema, Value::Object(keywords)) = (self.kind, self.value) else { return Some(self) };
        let is_constraint = |key: &&str| SUPPORTED_KEYWORDS.contains(key) || UNSUPPORTED_KEYWORDS.contains(key);
        match Vec::from_iter(keywords.keys().map(String::as_str).filter(is_constraint))[..] {
            [] => None,
            ["$ref"] => Some(resolve_reference(root, &keywords["$ref"]).map_or(self, Self::from_schema)),
            _ => Some(self),
        }
    }
}

impl PartialEq for Term<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && std::ptr::eq(self.value, other.value)
    }
}

impl Eq for Term<'_> {}

impl Hash for Term<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::ptr::hash(self.value, state);
    }
}

/// One selection from every `anyOf` and `oneOf` that applies to a value.
#[derive(Clone)]
pub struct Branch<'a> {
    /// The schemas whose type-specific keywords apply, in document order.
    pub schemas: Vec<&'a Keywords>,
    pub types: Vec<JsonType>,
    pub is_integer: bool,
    /// The only allowed values, if there is a `const` or an `enum`.
    constants: Option<Vec<&'a Value>>,
    /// A stack of what remains to be applied.
    pending: Vec<Condition<'a>>,
    visited_terms: HashSet<Term<'a>>,
}

#[derive(Clone, Copy)]
enum Condition<'a> {
    Term(Term<'a>),
    Choice { keyword: &'static str, alternatives: &'a [Value] },
}

impl<'a> Branch<'a> {
    /// Returns the allowed values of type `json_type`, or `None` if they are not enumerated.
    pub fn list_constants(&self, json_type: JsonType) -> Option<Vec<&'a Value>> {
        let constants = self.constants.as_ref()?.iter().copied();
        Some(constants.filter(|value| JsonType::from_value(value) == json_type).collect())
    }

    /// Returns the number of elements that a clone copies.
    fn count_elements(&self) -> usize {
        self.pending.len() + self.visited_terms.len() + self.constants.as_ref().map_or(0, Vec::len)
    }
}

impl<'a> GraphBuilder<'a> {
    /// Returns branches whose union is the set of values that satisfy all of `terms`.
    pub fn expand_branches(&mut self, terms: Vec<Term<'a>>) -> Result<Vec<Branch<'a>>> {
        let mut incomplete_branches = vec![Branch {
            schemas: Vec::new(),
            types: JsonType::ALL.into(),
            is_integer: false,
            constants: None,
            pending: terms.into_iter().rev().map(Condition::Term).collect(),
            visited_terms: HashSet::new(),
        }];
        let mut complete_branches = Vec::new();
        let mut expanded_choices = HashSet::new();
        let mut product_branch_count = 0;

        while let Some(mut branch) = incomplete_branches.pop() {
            match branch.pending.pop() {
                _ if branch.types.is_empty() => {}
                None => complete_branches.push(branch),
                Some(Condition::Term(term)) => {
                    self.apply_term(term, &mut branch)?;
                    incomplete_branches.push(branch);
                }
                Some(Condition::Choice { keyword, alternatives }) => {
                    let is_repeated = !expanded_choices.insert(alternatives.as_ptr());
                    product_branch_count += if is_repeated { alternatives.len() } else { 0 };
                    if is_repeated && product_branch_count > MAX_PRODUCT_BRANCH_COUNT {
                        let reason = format!("has more than {MAX_PRODUCT_BRANCH_COUNT} combinations with others");
                        self.reader.skip_keyword(keyword, &reason)?;
                        incomplete_branches.push(branch);
                        continue;
                    }
                    for alternative in alternatives.iter().rev() {
                        self.reader.count_steps(branch.count_elements())?;
                        let copy = incomplete_branches.push_mut(branch.clone());
                        copy.pending.push(Condition::Term(Term::from_schema(alternative)));
                    }
                }
            }
        }
        Ok(complete_branches)
    }

    fn apply_term(&mut self, term: Term<'a>, branch: &mut Branch<'a>) -> Result<()> {
        if !branch.visited_terms.insert(term) {
            return Ok(());
        }
        let keywords = match (term.kind, term.value) {
            (TermKind::Constant, value) => return self.apply_constants(std::slice::from_ref(value), branch),
            (_, Value::Object(keywords)) => keywords,
            (_, Value::Bool(true)) => return Ok(()),
            (_, Value::Bool(false)) => return self.apply_constants(&[], branch),
            _ => return self.reader.skip_keyword("subschema", "is neither an object nor a boolean"),
        };
        self.reader.count_steps(SUPPORTED_KEYWORDS.len() + UNSUPPORTED_KEYWORDS.len())?;

        branch.schemas.push(keywords);
        self.apply_type(keywords, branch)?;
        if let Some(value) = keywords.get("const") {
            self.apply_constants(std::slice::from_ref(value), branch)?;
        }
        if let Some(values) = self.reader.read_keyword(keywords, "enum", Value::as_array)? {
            self.apply_constants(values, branch)?;
        }
        self.apply_unsupported_keywords(keywords, branch)?;
        if term.kind == TermKind::Schema {
            let conditions = self.read_applicators(term.value, keywords)?;
            branch.pending.extend(conditions.into_iter().rev());
        }
        Ok(())
    }

    fn apply_type(&self, keywords: &Keywords, branch: &mut Branch) -> Result<()> {
        let Some(names) = self.reader.read_keyword(keywords, "type", convert_type_names)? else { return Ok(()) };
        let mut types = Vec::from_iter(names.iter().filter_map(|name| JsonType::from_schema_name(name)));
        // `nullable` is OpenAPI's spelling of a union with null. JSON Schema ignores it.
        if !self.reader.is_strict && keywords.get("nullable") == Some(&Value::Bool(true)) {
            types.push(JsonType::Null);
        }
        branch.types.retain(|json_type| types.contains(json_type));
        branch.is_integer |= !names.contains(&"number");
        Ok(())
    }

    fn apply_constants(&mut self, values: &'a [Value], branch: &mut Branch<'a>) -> Result<()> {
        self.reader.count_steps(values.len() * branch.constants.as_ref().map_or(1, Vec::len))?;
        match &mut branch.constants {
            Some(constants) => constants.retain(|constant| values.iter().any(|value| is_equal(constant, value))),
            None => branch.constants = Some(values.iter().collect()),
        }
        Ok(())
    }

    /// Skips the unsupported keywords, except for the trivial uses that schema generators emit.
    fn apply_unsupported_keywords(&self, keywords: &'a Keywords, branch: &mut Branch) -> Result<()> {
        for keyword in UNSUPPORTED_KEYWORDS {
            let Some(value) = keywords.get(keyword) else { continue };
            let allows_any_value = *value == true || Term::from_schema(value).simplify(self.root).is_none();
            match keyword {
                "not" if allows_any_value => branch.types.clear(),
                "uniqueItems" if *value == false => {}
                "propertyNames" if allows_any_value || *value == serde_json::json!({ "type": "string" }) => {}
                _ => self.reader.skip_keyword(keyword, "is not supported")?,
            }
        }
        Ok(())
    }

    /// Returns the subschemas that apply to the same value as `schema`, which has `keywords`.
    fn read_applicators(&mut self, schema: &'a Value, keywords: &'a Keywords) -> Result<Vec<Condition<'a>>> {
        let target = self.reader.read_keyword(keywords, "$ref", |value| resolve_reference(self.root, value))?;
        let conjuncts = self.reader.read_keyword(keywords, "allOf", Value::as_array)?;
        let terms = target.into_iter().chain(conjuncts.into_iter().flatten()).map(Term::from_schema);
        let mut conditions = Vec::from_iter(terms.map(Condition::Term));

        for keyword in ["anyOf", "oneOf"] {
            let convert_choice = |value: &'a Value| value.as_array().filter(|alternatives| !alternatives.is_empty());
            let Some(alternatives) = self.reader.read_keyword(keywords, keyword, convert_choice)? else { continue };
            conditions.push(Condition::Choice { keyword, alternatives });
            if keyword == "oneOf" && self.reader.is_strict {
                self.add_overlap_nodes(schema, alternatives)?;
            }
        }
        Ok(conditions)
    }

    /// Adds a node for each pair of the `alternatives` in the `oneOf` of `schema`.
    fn add_overlap_nodes(&mut self, schema: &'a Value, alternatives: &'a [Value]) -> Result<()> {
        if self.one_of_overlaps.contains_key(&std::ptr::from_ref(schema)) {
            return Ok(());
        }
        let siblings = Term { kind: TermKind::LocalKeywords, value: schema };
        let mut overlaps = Vec::new();
        for (index, first) in alternatives.iter().enumerate() {
            for second in &alternatives[..index] {
                overlaps.push(self.add_node([siblings, Term::from_schema(first), Term::from_schema(second)])?);
            }
        }
        self.one_of_overlaps.insert(schema, overlaps);
        Ok(())
    }
}

/// Returns the subschema of `root` that `reference` names, if it is a URI fragment with a JSON pointer.
fn resolve_reference<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    let pointer = percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()?;
    root.pointer(if pointer == "/" { "" } else { &pointer }).filter(|target| is_schema(target))
}

fn convert_type_names(value: &Value) -> Option<Vec<&str>> {
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    names.iter().map(|name| name.as_str().filter(|name| JsonType::from_schema_name(name).is_some())).collect()
}

/// Compares two values as JSON Schema does, where 1 equals 1.0.
fn is_equal(first: &Value, second: &Value) -> bool {
    match (first, second) {
        (Value::Number(_), Value::Number(_)) => first.as_f64() == second.as_f64(),
        (Value::Array(first), Value::Array(second)) => {
            first.len() == second.len() && first.iter().zip(second).all(|(first, second)| is_equal(first, second))
        }
        (Value::Object(first), Value::Object(second)) => {
            let is_in_second = |(key, value)| second.get(key).is_some_and(|other| is_equal(value, other));
            first.len() == second.len() && first.iter().all(is_in_second)
        }
        _ => first == second,
    }
}
