//! Reads the keywords of numbers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use lowbit_formats::Result;
use serde_json::{Value, json};

use super::branches::Branch;
use super::graph::GraphBuilder;
use super::{Bound, NumberShape};

/// The maximum `multipleOf`, without its decimal point. Its automaton has a state for each remainder.
const MAX_DIVISOR_DIGITS: f64 = 100_000.0;
/// The distance from an integer at which a quotient of two decimal numbers still counts as exact.
const QUOTIENT_TOLERANCE: f64 = 1e-9;
/// The steps that compiling one numeric schema in llguidance counts as.
const PROBE_STEP_COUNT: usize = 1000;

/// The result of [`check_number_schema`] by the text of its schema.
pub type NumberCheckCache = HashMap<String, Option<bool>>;

/// One numeric keyword.
#[derive(Clone, Copy)]
enum Constraint {
    Minimum(Bound),
    Maximum(Bound),
    Divisor(f64),
}

impl Constraint {
    fn is_satisfied_by(self, number: f64) -> bool {
        match self {
            Self::Minimum(bound) => number > bound.value || (number == bound.value && !bound.is_exclusive),
            Self::Maximum(bound) => number < bound.value || (number == bound.value && !bound.is_exclusive),
            Self::Divisor(divisor) => (number / divisor - (number / divisor).round()).abs() <= QUOTIENT_TOLERANCE,
        }
    }

    fn get_keyword(self) -> &'static str {
        match self {
            Self::Minimum(Bound { is_exclusive: false, .. }) => "minimum",
            Self::Minimum(Bound { is_exclusive: true, .. }) => "exclusiveMinimum",
            Self::Maximum(Bound { is_exclusive: false, .. }) => "maximum",
            Self::Maximum(Bound { is_exclusive: true, .. }) => "exclusiveMaximum",
            Self::Divisor(_) => "multipleOf",
        }
    }

    fn get_value(self) -> f64 {
        match self {
            Self::Minimum(bound) | Self::Maximum(bound) => bound.value,
            Self::Divisor(divisor) => divisor,
        }
    }
}

impl NumberShape {
    /// Returns schemas that each have at most one `multipleOf`, and whose intersection is this shape.
    pub fn to_schemas(&self) -> Vec<Value> {
        let mut schema = json!({ "type": if self.is_integer { "integer" } else { "number" } });
        for bound in self.minimum.map(Constraint::Minimum).into_iter().chain(self.maximum.map(Constraint::Maximum)) {
            schema[bound.get_keyword()] = bound.get_value().into();
        }
        let mut schemas = vec![schema; self.divisors.len().max(1)];
        for (schema, &divisor) in schemas.iter_mut().zip(&self.divisors) {
            schema["multipleOf"] = divisor.into();
        }
        schemas
    }

    fn add_constraint(&mut self, constraint: Constraint) {
        // A new bound has no effect if the value of the current one satisfies it.
        let tighten = |current: Option<Bound>, bound| {
            current.filter(|current| constraint.is_satisfied_by(current.value)).or(Some(bound))
        };
        match constraint {
            Constraint::Minimum(bound) => self.minimum = tighten(self.minimum, bound),
            Constraint::Maximum(bound) => self.maximum = tighten(self.maximum, bound),
            Constraint::Divisor(divisor) => self.divisors.push(divisor),
        }
    }
}

impl<'a> GraphBuilder<'a> {
    /// Returns the numbers that satisfy `branch`, if there are any.
    pub fn read_number_shape(&mut self, branch: &Branch<'a>) -> Result<Option<NumberShape>> {
        let mut shape = NumberShape { is_integer: branch.is_integer, ..NumberShape::default() };
        for constraint in self.read_constraints(branch)? {
            let mut candidate = shape.clone();
            candidate.add_constraint(constraint);
            match self.check_number_shape(&candidate)? {
                Some(true) => shape = candidate,
                Some(false) => return Ok(None),
                None => self.reader.skip_keyword(constraint.get_keyword(), "has too many digits")?,
            }
        }
        Ok(Some(shape))
    }

    /// Returns those of the numbers `values` that satisfy `branch`.
    pub fn filter_numbers(&mut self, branch: &Branch<'a>, mut values: Vec<&'a Value>) -> Result<Vec<&'a Value>> {
        let constraints = self.read_constraints(branch)?;
        self.reader.count_steps(values.len() * constraints.len())?;
        let is_valid = |number: f64| {
            let has_valid_type = !branch.is_integer || number.fract() == 0.0;
            has_valid_type && constraints.iter().all(|constraint| constraint.is_satisfied_by(number))
        };
        values.retain(|value| value.as_f64().is_some_and(is_valid));
        Ok(values)
    }

    fn read_constraints(&self, branch: &Branch<'a>) -> Result<Vec<Constraint>> {
        let mut constraints = Vec::new();
        for keywords in &branch.schemas {
            for (keyword, exclusive_keyword, create_constraint) in [
                ("minimum", "exclusiveMinimum", Constraint::Minimum as fn(Bound) -> Constraint),
                ("maximum", "exclusiveMaximum", Constraint::Maximum),
            ] {
                // In draft 4, the exclusive keyword is a flag on the other one.
                let exclusive_flag = keywords.get(exclusive_keyword).and_then(Value::as_bool);
                if let Some(value) = self.reader.read_keyword(keywords, keyword, Value::as_f64)? {
                    constraints.push(create_constraint(Bound { value, is_exclusive: exclusive_flag == Some(true) }));
                }
                if exclusive_flag.is_none()
                    && let Some(value) = self.reader.read_keyword(keywords, exclusive_keyword, Value::as_f64)?
                {
                    constraints.push(create_constraint(Bound { value, is_exclusive: true }));
                }
            }
            let convert_divisor = |value: &Value| value.as_f64().filter(|&divisor| divisor > 0.0);
            let divisor = self.reader.read_keyword(keywords, "multipleOf", convert_divisor)?;
            constraints.extend(divisor.map(Constraint::Divisor));
        }
        Ok(constraints)
    }

    /// Returns whether any number has `shape`, or `None` if llguidance cannot express it.
    fn check_number_shape(&mut self, shape: &NumberShape) -> Result<Option<bool>> {
        self.reader.count_steps(1 + shape.divisors.len() * PROBE_STEP_COUNT)?;
        let read_digits = |divisor: &f64| divisor.to_string().replace('.', "").parse().unwrap_or(f64::INFINITY);
        if shape.divisors.iter().map(read_digits).product::<f64>() > MAX_DIVISOR_DIGITS {
            return Ok(None);
        }
        for schema in shape.to_schemas() {
            let result = match self.number_checks.entry(schema.to_string()) {
                Entry::Occupied(entry) => *entry.get(),
                Entry::Vacant(entry) => {
                    self.reader.count_steps(PROBE_STEP_COUNT)?;
                    *entry.insert(check_number_schema(schema))
                }
            };
            if result != Some(true) {
                return Ok(result);
            }
        }
        Ok(Some(true))
    }
}

/// Returns whether any number satisfies `schema`, or `None` if llguidance cannot compile it.
fn check_number_schema(schema: Value) -> Option<bool> {
    let grammar = GrammarInit::Serialized(TopLevelGrammar::from_json_schema(schema));
    match catch_unwind(AssertUnwindSafe(|| grammar.to_internal(None, ParserLimits::default()))) {
        Ok(_) => Some(true),
        Err(error) => error.to_string().starts_with("Unsatisfiable schema").then_some(false),
    }
}
