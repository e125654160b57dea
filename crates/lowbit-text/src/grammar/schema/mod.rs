//! Normalizes a JSON schema to a graph that has no references, intersections or unsatisfiable parts.
//!
//! llguidance's own schema compiler fixes the order of properties and writes only JSON, so it is not used.
//!
//! A node stands for a set of subschemas that one value must all satisfy. A schema has finitely many such sets, so
//! recursive references need no special case. Skipping a keyword only ever allows more values.

mod branches;
mod containers;
mod formats;
mod graph;
mod numbers;
mod patterns;
mod reader;
mod strings;

use std::rc::Rc;

use regex_syntax::hir::Hir;
use serde_json::Value;

use crate::format::JsonType;
pub use graph::SchemaNormalizer;
pub use patterns::format_regex;

/// An index into [`Schema::nodes`].
pub type NodeId = usize;

pub struct Schema {
    /// The alternatives of each node. Every node that [`Schema::ROOT`] leads to has at least one, and the root has
    /// none if no value satisfies the schema.
    pub nodes: Vec<Vec<Shape>>,
    pub is_strict: bool,
}

impl Schema {
    pub const ROOT: NodeId = 0;
}

/// A set of values of one type.
pub enum Shape {
    /// One value that is neither an array nor an object.
    Constant(Value),
    Number(NumberShape),
    String(StringShape),
    Array(ArrayShape),
    Object(ObjectShape),
}

impl Shape {
    pub fn get_type(&self) -> JsonType {
        match self {
            Self::Constant(value) => JsonType::from_value(value),
            Self::Number(_) => JsonType::Number,
            Self::String(_) => JsonType::String,
            Self::Array(_) => JsonType::Array,
            Self::Object(_) => JsonType::Object,
        }
    }
}

#[derive(Clone, Default)]
pub struct NumberShape {
    pub is_integer: bool,
    pub minimum: Option<Bound>,
    pub maximum: Option<Bound>,
    pub divisors: Vec<f64>,
}

#[derive(Clone, Copy)]
pub struct Bound {
    pub value: f64,
    pub is_exclusive: bool,
}

/// The strings that wholly match all of `patterns` and none of `excluded_patterns`.
#[derive(Clone, Default)]
pub struct StringShape {
    pub patterns: Vec<Rc<Hir>>,
    pub excluded_patterns: Vec<Rc<Hir>>,
    /// In Unicode scalar values.
    pub length: CountRange,
}

impl StringShape {
    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty() || !self.excluded_patterns.is_empty()
    }
}

pub struct ArrayShape {
    pub prefix_items: Vec<NodeId>,
    /// The node of each item after the prefix.
    pub items: NodeId,
    pub item_count: CountRange,
}

pub struct ObjectShape {
    /// In the order of their declaration.
    pub properties: Vec<Property>,
    /// The keys of these are disjoint, and exclude the names of `properties`.
    pub additional_properties: Vec<AdditionalProperty>,
    pub member_count: CountRange,
}

pub struct Property {
    pub name: String,
    pub value: NodeId,
    pub is_required: bool,
}

pub struct AdditionalProperty {
    pub key: StringShape,
    pub value: NodeId,
}

/// An inclusive range of counts. The default has every count.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct CountRange {
    pub min: usize,
    pub max: Option<usize>,
}

impl CountRange {
    pub fn from_exact(count: usize) -> Self {
        Self { min: count, max: Some(count) }
    }

    pub fn contains(self, count: usize) -> bool {
        count >= self.min && self.max.is_none_or(|max| count <= max)
    }

    pub fn is_empty(self) -> bool {
        !self.contains(self.min)
    }

    pub fn intersect(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    /// Returns the range for what remains after `count` elements.
    pub fn subtract(self, count: usize) -> Self {
        Self { min: self.min.saturating_sub(count), max: self.max.map(|max| max.saturating_sub(count)) }
    }
}
