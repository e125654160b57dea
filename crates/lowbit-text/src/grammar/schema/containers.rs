//! Reads the keywords of arrays and objects.

use std::collections::HashSet;
use std::rc::Rc;

use lowbit_formats::Result;
use regex_syntax::hir::Hir;
use serde_json::{Map, Value};

use super::branches::{Branch, Term};
use super::graph::GraphBuilder;
use super::reader::Keywords;
use super::{AdditionalProperty, ArrayShape, CountRange, ObjectShape, Property, StringShape};

/// The maximum number of sets into which the patterns of `patternProperties` may divide an object's keys.
const MAX_KEY_CLASS_COUNT: usize = 64;

static UNSATISFIABLE_SCHEMA: Value = Value::Bool(false);

/// What one schema or constant requires of an array's items.
struct ItemTerms<'a> {
    prefix_items: Vec<Term<'a>>,
    items: Option<Term<'a>>,
}

/// What one schema or constant requires of an object's members.
struct MemberTerms<'a> {
    properties: Option<&'a Map<String, Value>>,
    /// Converts a value of `properties`.
    create_term: fn(&'a Value) -> Term<'a>,
    pattern_properties: Vec<(&'a str, Term<'a>)>,
    additional_properties: Option<Term<'a>>,
}

impl<'a> MemberTerms<'a> {
    /// Returns the terms for a key that matches `matched_patterns` and no others. `name` is `None` if no schema
    /// declares the key.
    fn list_terms(&self, name: Option<&str>, matched_patterns: &[&str]) -> Vec<Term<'a>> {
        let declared_term = name.and_then(|name| self.properties?.get(name)).map(self.create_term);
        let matches = self.pattern_properties.iter().filter(|(pattern, _)| matched_patterns.contains(pattern));
        let mut terms = Vec::from_iter(declared_term.into_iter().chain(matches.map(|&(_, term)| term)));
        if terms.is_empty() {
            terms.extend(self.additional_properties);
        }
        terms
    }
}

/// The undeclared keys that match the same patterns.
#[derive(Clone, Default)]
struct KeyClass<'a> {
    key: StringShape,
    matched_patterns: Vec<&'a str>,
}

impl<'a> GraphBuilder<'a> {
    /// Returns the arrays that satisfy `branch`, and that equal `constant` if there is one.
    pub fn read_array_shape(&mut self, branch: &Branch<'a>, constant: Option<&'a Vec<Value>>) -> Result<ArrayShape> {
        let mut item_count = constant.map(|items| CountRange::from_exact(items.len())).unwrap_or_default();
        let convert_constant = |items: &'a Vec<Value>| ItemTerms {
            prefix_items: items.iter().map(Term::from_constant).collect(),
            items: None,
        };
        let mut sources = Vec::from_iter(constant.map(convert_constant));
        for keywords in &branch.schemas {
            item_count = item_count.intersect(self.reader.read_count_range(keywords, "minItems", "maxItems")?);
            sources.push(self.read_item_terms(keywords)?);
        }

        let prefix_length = sources.iter().map(|source| source.prefix_items.len()).max().unwrap_or(0);
        self.reader.count_steps((prefix_length + 1) * sources.len())?;
        let mut add_item_node = |index: usize| {
            self.add_node(sources.iter().filter_map(|source| source.prefix_items.get(index).copied().or(source.items)))
        };
        let prefix_items = (0..prefix_length).map(&mut add_item_node).collect::<Result<_>>()?;
        Ok(ArrayShape { prefix_items, items: add_item_node(prefix_length)?, item_count })
    }

    fn read_item_terms(&self, keywords: &'a Keywords) -> Result<ItemTerms<'a>> {
        // Before draft 2020-12, a tuple was an array in `items`.
        let is_legacy_tuple = keywords.get("items").is_some_and(Value::is_array);
        let (prefix_keyword, items_keyword) =
            if is_legacy_tuple { ("items", "additionalItems") } else { ("prefixItems", "items") };
        let prefix_items = self.reader.read_keyword(keywords, prefix_keyword, Value::as_array)?;
        Ok(ItemTerms {
            prefix_items: prefix_items.into_iter().flatten().map(Term::from_schema).collect(),
            items: self.reader.read_subschema(keywords, items_keyword)?.map(Term::from_schema),
        })
    }

    /// Returns the objects that satisfy `branch`, and that equal `constant` if there is one.
    pub fn read_object_shape(
        &mut self,
        branch: &Branch<'a>,
        constant: Option<&'a Map<String, Value>>,
    ) -> Result<ObjectShape> {
        let mut member_count = CountRange::default();
        let mut required_names = Vec::from_iter(constant.into_iter().flat_map(Map::keys).map(String::as_str));
        let mut sources = Vec::from_iter(constant.map(|members| MemberTerms {
            properties: Some(members),
            create_term: Term::from_constant,
            pattern_properties: Vec::new(),
            additional_properties: Some(Term::from_schema(&UNSATISFIABLE_SCHEMA)),
        }));
        for keywords in &branch.schemas {
            let range = self.reader.read_count_range(keywords, "minProperties", "maxProperties")?;
            member_count = member_count.intersect(range);
            required_names.extend(self.reader.read_keyword(keywords, "required", convert_names)?.unwrap_or_default());
            sources.push(self.read_member_terms(keywords)?);
        }

        let declared_names = sources.iter().flat_map(|source| source.properties).flat_map(Map::keys);
        let mut names = Vec::from_iter(declared_names.map(String::as_str).chain(required_names.iter().copied()));
        self.reader.count_steps((names.len() + 1) * sources.len())?;
        let mut listed_names = HashSet::new();
        names.retain(|name| listed_names.insert(*name));
        let key_classes = self.partition_keys(&names, &mut sources)?;

        let required_names = HashSet::<&str>::from_iter(required_names);
        let mut properties = Vec::new();
        for name in names {
            let mut matched_patterns = Vec::new();
            for pattern in list_patterns(&sources) {
                matched_patterns.extend(self.matches_pattern(pattern, name)?.then_some(pattern));
            }
            let terms = sources.iter().flat_map(|source| source.list_terms(Some(name), &matched_patterns));
            let is_required = required_names.contains(name);
            properties.push(Property { name: name.into(), value: self.add_node(terms)?, is_required });
        }

        let mut additional_properties = Vec::new();
        for KeyClass { key, matched_patterns } in key_classes {
            let terms = sources.iter().flat_map(|source| source.list_terms(None, &matched_patterns));
            additional_properties.push(AdditionalProperty { key, value: self.add_node(terms)? });
        }
        Ok(ObjectShape { properties, additional_properties, member_count })
    }

    fn read_member_terms(&self, keywords: &'a Keywords) -> Result<MemberTerms<'a>> {
        let patterns = self.reader.read_keyword(keywords, "patternProperties", Value::as_object)?.into_iter().flatten();
        Ok(MemberTerms {
            properties: self.reader.read_keyword(keywords, "properties", Value::as_object)?,
            create_term: Term::from_schema,
            pattern_properties: patterns.map(|(pattern, value)| (pattern.as_str(), Term::from_schema(value))).collect(),
            additional_properties: self.reader.read_subschema(keywords, "additionalProperties")?.map(Term::from_schema),
        })
    }

    /// Partitions the keys other than `names` by the patterns of `sources`, and removes those that cannot be enforced.
    fn partition_keys(&mut self, names: &[&str], sources: &mut [MemberTerms<'a>]) -> Result<Vec<KeyClass<'a>>> {
        let mut undeclared_keys = KeyClass::default();
        if !names.is_empty() {
            let literals = names.iter().map(|name| Hir::literal(name.as_bytes()));
            undeclared_keys.key.excluded_patterns.push(Rc::new(Hir::alternation(literals.collect())));
        }

        let mut classes = vec![undeclared_keys];
        for source in sources {
            for (pattern, term) in std::mem::take(&mut source.pattern_properties) {
                if let Some(refined_classes) = self.split_key_classes(&classes, pattern)? {
                    classes = refined_classes;
                    source.pattern_properties.push((pattern, term));
                } else {
                    self.reader.skip_keyword("patternProperties", "has an unsupported pattern, or too many")?;
                    // Otherwise the keys that match the pattern would count as additional.
                    source.additional_properties = None;
                }
            }
        }
        Ok(classes)
    }

    /// Splits each of `classes` into the keys that match `pattern` and the rest. `None` means that it is too complex.
    fn split_key_classes(&mut self, classes: &[KeyClass<'a>], pattern: &'a str) -> Result<Option<Vec<KeyClass<'a>>>> {
        let Some(hir) = self.compile_pattern(pattern)? else { return Ok(None) };
        let mut refined_classes = Vec::new();
        for class in classes {
            let mut matching = class.clone();
            matching.key.patterns.push(hir.clone());
            matching.matched_patterns.push(pattern);
            let mut remainder = class.clone();
            remainder.key.excluded_patterns.push(hir.clone());

            for part in [matching, remainder] {
                let Some(is_satisfiable) = self.check_string_shape(&part.key)? else { return Ok(None) };
                refined_classes.extend(is_satisfiable.then_some(part));
            }
        }
        Ok((refined_classes.len() <= MAX_KEY_CLASS_COUNT).then_some(refined_classes))
    }
}

fn list_patterns<'a>(sources: &[MemberTerms<'a>]) -> impl Iterator<Item = &'a str> {
    sources.iter().flat_map(|source| &source.pattern_properties).map(|&(pattern, _)| pattern)
}

fn convert_names(value: &Value) -> Option<Vec<&str>> {
    value.as_array()?.iter().map(Value::as_str).collect()
}
