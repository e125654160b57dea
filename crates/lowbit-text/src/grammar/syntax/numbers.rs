//! The terminals of numbers.

use serde_json::{Number, json};

use crate::grammar::lark::Terminal;
use crate::grammar::schema::{Bound, NumberShape};

/// The largest decimal exponent at which every mantissa gives a normal `f64`.
const MAX_EXPONENT: i32 = 307;
const MIN_MANTISSA: Bound = Bound { value: 1.0, is_exclusive: false };
const MAX_MANTISSA: Bound = Bound { value: 10.0, is_exclusive: true };

/// Returns the terminal for the numbers of `shape`. An integer has no fraction and no exponent.
pub fn match_number_shape(shape: &NumberShape) -> Terminal {
    let mut alternatives = vec![Terminal::intersect(shape.to_schemas().iter().map(Terminal::from_number_schema))];

    // llguidance allows an exponent only in an unbounded number. It would end `1e-05` after the `1`.
    if !shape.is_integer && shape.divisors.is_empty() && shape.minimum.or(shape.maximum).is_some() {
        let negate = |bound: Option<Bound>| bound.map(|bound| Bound { value: -bound.value, ..bound });
        alternatives.extend(match_scientific(shape.minimum, shape.maximum));
        let magnitudes = match_scientific(negate(shape.maximum), negate(shape.minimum));
        alternatives.extend(magnitudes.map(|item| Terminal::concatenate([Terminal::from_literal("-"), item])));
    }
    Terminal::unite(alternatives)
}

/// Returns the terminal for the spellings of `number`.
pub fn match_number_constant(number: &Number) -> Terminal {
    // A float's `Display` has no exponent and no `.0`.
    let decimal = number.as_f64().filter(|_| number.is_f64()).map(|value| value.to_string());
    Terminal::unite(decimal.iter().chain([&number.to_string()]).map(|text| Terminal::from_literal(text)))
}

/// A positive bound in normalized scientific notation.
#[derive(Clone, Copy)]
struct ScientificBound {
    mantissa: Bound,
    exponent: i32,
}

impl ScientificBound {
    fn from_bound(bound: Bound) -> Option<Self> {
        let text = format!("{:e}", bound.value);
        let (mantissa, exponent) = text.split_once('e')?;
        Some(Self { mantissa: Bound { value: mantissa.parse().ok()?, ..bound }, exponent: exponent.parse().ok()? })
    }
}

/// Returns terminals for the positive numbers between two bounds, in normalized scientific notation.
fn match_scientific(minimum: Option<Bound>, maximum: Option<Bound>) -> impl Iterator<Item = Terminal> {
    let low = minimum.filter(|bound| bound.value > 0.0).and_then(ScientificBound::from_bound);
    let low = low.unwrap_or(ScientificBound { mantissa: MIN_MANTISSA, exponent: -MAX_EXPONENT });
    let high = maximum.and_then(ScientificBound::from_bound);
    let high = high.unwrap_or(ScientificBound { mantissa: MAX_MANTISSA, exponent: MAX_EXPONENT });

    // The bounds restrict the mantissa only in their own decades.
    let mut terminals = Vec::new();
    if high.mantissa.value > 0.0 && low.exponent == high.exponent {
        terminals.push(match_decades(low.mantissa, high.mantissa, low.exponent, low.exponent));
    } else if high.mantissa.value > 0.0 && low.exponent < high.exponent {
        terminals.push(match_decades(low.mantissa, MAX_MANTISSA, low.exponent, low.exponent));
        terminals.push(match_decades(MIN_MANTISSA, MAX_MANTISSA, low.exponent + 1, high.exponent - 1));
        terminals.push(match_decades(MIN_MANTISSA, high.mantissa, high.exponent, high.exponent));
    }
    terminals.into_iter().flatten()
}

/// Returns the terminal for a mantissa and an exponent that are each within their bounds, if there is such a number.
fn match_decades(minimum: Bound, maximum: Bound, min_exponent: i32, max_exponent: i32) -> Option<Terminal> {
    let is_point = minimum.value == maximum.value && !minimum.is_exclusive && !maximum.is_exclusive;
    if min_exponent > max_exponent || !(minimum.value < maximum.value || is_point) {
        return None;
    }

    let match_exponent = |prefix: &str, min_magnitude: i32, max_magnitude: i32| {
        let schema = json!({ "type": "integer", "minimum": min_magnitude, "maximum": max_magnitude });
        let digits = Terminal::intersect([Terminal::from_number_schema(&schema), Terminal::from_regex("[0-9]+")]);
        (min_magnitude <= max_magnitude).then(|| Terminal::concatenate([Terminal::from_regex(prefix), digits]))
    };
    let negative_exponent = match_exponent("[eE]-0?", (-max_exponent).max(1), -min_exponent);
    let positive_exponent = match_exponent(r"[eE]\+?0?", min_exponent.max(0), max_exponent);

    let mantissa = NumberShape { minimum: Some(minimum), maximum: Some(maximum), ..NumberShape::default() };
    Some(Terminal::concatenate([
        Terminal::intersect(mantissa.to_schemas().iter().map(Terminal::from_number_schema)),
        Terminal::unite(negative_exponent.into_iter().chain(positive_exponent)),
    ]))
}
