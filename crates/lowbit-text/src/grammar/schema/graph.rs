//! Builds the nodes of a schema, and removes what no value satisfies.

use std::collections::HashMap;

use lowbit_formats::{Error, Result};
use serde_json::Value;

use super::branches::{Branch, Term};
use super::numbers::NumberCheckCache;
use super::patterns::PatternCache;
use super::reader::{KeywordReader, is_schema};
use super::{CountRange, NodeId, Schema, Shape};
use crate::format::JsonType;

/// The steps that creating a node counts as. It bounds their memory.
const NODE_STEP_COUNT: usize = 64;

/// Normalizes the schemas of one request. They share their caches, and one limit on the work.
#[derive(Default)]
pub struct SchemaNormalizer {
    reader: KeywordReader,
    patterns: PatternCache,
    number_checks: NumberCheckCache,
}

impl SchemaNormalizer {
    /// Normalizes `schema`. Unless `is_strict`, each keyword that cannot be enforced is skipped.
    pub fn normalize(&mut self, schema: &Value, is_strict: bool) -> Result<Schema> {
        if !is_schema(schema) {
            return Err(Error::Input("a schema must be a JSON object".into()));
        }
        self.reader.is_strict = is_strict;
        let builder = GraphBuilder {
            reader: &mut self.reader,
            patterns: &mut self.patterns,
            number_checks: &mut self.number_checks,
            root: schema,
            one_of_overlaps: HashMap::new(),
            node_terms: Vec::new(),
            node_ids: HashMap::new(),
        };
        Ok(Schema { nodes: builder.build()?, is_strict })
    }
}

pub struct GraphBuilder<'a> {
    pub reader: &'a mut KeywordReader,
    pub patterns: &'a mut PatternCache,
    pub number_checks: &'a mut NumberCheckCache,
    pub root: &'a Value,
    /// For each `oneOf` of a strict schema, by address: nodes that each combine two of its alternatives.
    pub one_of_overlaps: HashMap<*const Value, Vec<NodeId>>,
    node_terms: Vec<Vec<Term<'a>>>,
    node_ids: HashMap<Vec<Term<'a>>, NodeId>,
}

impl<'a> GraphBuilder<'a> {
    /// Returns the alternatives of each node, starting with the root.
    fn build(mut self) -> Result<Vec<Vec<Shape>>> {
        self.add_node([Term::from_schema(self.root)])?;
        let mut nodes = Vec::new();
        while let Some(terms) = self.node_terms.get(nodes.len()).cloned() {
            let mut shapes = Vec::new();
            for branch in self.expand_branches(terms)? {
                self.read_shapes(&branch, &mut shapes)?;
            }
            nodes.push(shapes);
        }

        let is_satisfiable = self.find_satisfiable_nodes(&nodes)?;
        // `oneOf` was read as `anyOf`, which is the same if no value satisfies two alternatives.
        if self.one_of_overlaps.values().flatten().any(|&overlap| is_satisfiable[overlap]) {
            self.reader.skip_keyword("oneOf", "has alternatives that may overlap")?;
        }
        for shapes in &mut nodes {
            shapes.retain(|shape| is_shape_satisfiable(shape, &is_satisfiable));
            shapes.iter_mut().for_each(|shape| remove_unsatisfiable_children(shape, &is_satisfiable));
        }
        Ok(nodes)
    }

    /// Returns the node of the values that satisfy all of `terms`.
    pub fn add_node(&mut self, terms: impl IntoIterator<Item = Term<'a>>) -> Result<NodeId> {
        let mut unique_terms = Vec::new();
        for term in terms {
            self.reader.count_steps(1 + unique_terms.len())?;
            unique_terms.extend(term.simplify(self.root).filter(|term| !unique_terms.contains(term)));
        }
        if let Some(&id) = self.node_ids.get(&unique_terms) {
            return Ok(id);
        }

        self.reader.count_steps(NODE_STEP_COUNT)?;
        let id = self.node_terms.len();
        self.node_ids.insert(unique_terms.clone(), id);
        self.node_terms.push(unique_terms);
        Ok(id)
    }

    /// Appends the shapes of the values that satisfy `branch`.
    fn read_shapes(&mut self, branch: &Branch<'a>, shapes: &mut Vec<Shape>) -> Result<()> {
        for &json_type in &branch.types {
            let constants = branch.list_constants(json_type);
            if constants.as_ref().is_some_and(Vec::is_empty) {
                continue;
            }
            let to_shapes = |values: Vec<&Value>| Vec::from_iter(values.into_iter().cloned().map(Shape::Constant));

            match (json_type, constants) {
                (JsonType::Null, _) => shapes.push(Shape::Constant(Value::Null)),
                (JsonType::Boolean, None) => shapes.extend([true, false].map(|value| Shape::Constant(value.into()))),
                (JsonType::Boolean, Some(values)) => shapes.extend(to_shapes(values)),
                (JsonType::Number, None) => shapes.extend(self.read_number_shape(branch)?.map(Shape::Number)),
                (JsonType::Number, Some(values)) => shapes.extend(to_shapes(self.filter_numbers(branch, values)?)),
                (JsonType::String, None) => shapes.extend(self.read_string_shape(branch)?.map(Shape::String)),
                (JsonType::String, Some(values)) => shapes.extend(to_shapes(self.filter_strings(branch, values)?)),
                (JsonType::Array, None) => shapes.push(Shape::Array(self.read_array_shape(branch, None)?)),
                (JsonType::Array, Some(values)) => {
                    for value in values {
                        shapes.push(Shape::Array(self.read_array_shape(branch, value.as_array())?));
                    }
                }
                (JsonType::Object, None) => shapes.push(Shape::Object(self.read_object_shape(branch, None)?)),
                (JsonType::Object, Some(values)) => {
                    for value in values {
                        shapes.push(Shape::Object(self.read_object_shape(branch, value.as_object())?));
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns whether each node has a finite value. This is a least fixed point, since nodes can be recursive.
    fn find_satisfiable_nodes(&mut self, nodes: &[Vec<Shape>]) -> Result<Vec<bool>> {
        let mut is_satisfiable = vec![false; nodes.len()];
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            // A node is created before its children, so this order needs only one pass for a tree.
            for (id, shapes) in nodes.iter().enumerate().rev() {
                self.reader.count_steps(1 + shapes.len())?;
                if !is_satisfiable[id] && shapes.iter().any(|shape| is_shape_satisfiable(shape, &is_satisfiable)) {
                    is_satisfiable[id] = true;
                    has_changed = true;
                }
            }
        }
        Ok(is_satisfiable)
    }
}

fn is_shape_satisfiable(shape: &Shape, is_satisfiable: &[bool]) -> bool {
    match shape {
        Shape::Constant(_) | Shape::Number(_) | Shape::String(_) => true,
        Shape::Array(array) => {
            let mut required_items = array.prefix_items.iter().chain([&array.items]).take(array.item_count.min);
            !array.item_count.is_empty() && required_items.all(|&item| is_satisfiable[item])
        }
        Shape::Object(object) => {
            let required_properties = || object.properties.iter().filter(|property| property.is_required);
            let is_open = object.additional_properties.iter().any(|property| is_satisfiable[property.value]);
            let possible_count = CountRange {
                min: required_properties().count(),
                max: (!is_open).then(|| object.properties.iter().filter(|item| is_satisfiable[item.value]).count()),
            };
            required_properties().all(|property| is_satisfiable[property.value])
                && !object.member_count.intersect(possible_count).is_empty()
        }
    }
}

/// Removes the optional items and members that no value satisfies, where generation would reach a dead end.
fn remove_unsatisfiable_children(shape: &mut Shape, is_satisfiable: &[bool]) {
    match shape {
        Shape::Constant(_) | Shape::Number(_) | Shape::String(_) => {}
        Shape::Array(array) => {
            let max = array.prefix_items.iter().chain([&array.items]).position(|&item| !is_satisfiable[item]);
            array.item_count = array.item_count.intersect(CountRange { min: 0, max });
            array.prefix_items.truncate(array.item_count.max.unwrap_or(usize::MAX));
        }
        Shape::Object(object) => {
            object.properties.retain(|property| is_satisfiable[property.value]);
            object.additional_properties.retain(|property| is_satisfiable[property.value]);
        }
    }
}
