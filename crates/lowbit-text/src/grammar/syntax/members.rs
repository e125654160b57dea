//! The rules for an object's members in any order, with a size that is linear in their number.
//!
//! The rules carry a 64-bit state, which llguidance evaluates while it parses. From the lowest bit, it holds the number
//! of optional members, of undeclared members and of ordered properties so far, and a flag for each other property.
//!
//! A required property is ordered if the schema is strict, or if no flag is left for it. The ordered properties keep
//! their relative order, and the others may come between them. An optional property without a flag may repeat.

use std::fmt;
use std::ops::Range;

use crate::grammar::lark::{LarkBuilder, Rule, format_repetition};
use crate::grammar::schema::{CountRange, ObjectShape};

const STATE_BIT_COUNT: usize = u64::BITS as usize;
/// The undeclared members that may precede the last required one. Without a limit, a model that does not know a
/// required key would invent others forever.
const MAX_EARLY_UNDECLARED_COUNT: usize = 7;
const ALWAYS: &str = "true";
const NEVER: &str = "not(true)";

/// The rules around and between the elements of a list.
#[derive(Clone, Copy)]
pub struct Punctuation {
    pub open: Rule,
    pub separator: Rule,
    pub close: Rule,
}

impl Punctuation {
    /// Returns the expression for a list of `count` elements without its brackets, or `None` if it must be empty.
    /// It matches at least one element.
    pub fn format_elements(&self, element: Rule, count: CountRange) -> Option<String> {
        let CountRange { min, max } = count.subtract(1);
        let further_elements = format_repetition(&format!("({} {element})", self.separator), min, max);
        (count.max != Some(0)).then(|| format!("{element} {further_elements}"))
    }

    /// Returns the expression for a list with its brackets. `elements` is `None` if it must be empty.
    pub fn format_list(&self, elements: Option<String>, may_be_empty: bool) -> String {
        let Self { open, close, .. } = self;
        match elements {
            None => format!("{open} {close}"),
            Some(elements) if may_be_empty => format!("{open} {close} | {open} {elements}"),
            Some(elements) => format!("{open} {elements}"),
        }
    }
}

/// An expression for the key and the value of each member of an [`ObjectShape`].
pub struct Members {
    pub properties: Vec<String>,
    pub additional_properties: Vec<String>,
}

/// A range of the state's bits. A field without bits satisfies every condition.
#[derive(Clone)]
struct Field(Range<usize>);

impl Field {
    /// Returns the field of `bit_count` bits that follows this one, or of as many bits as are left.
    fn allocate_next(&self, bit_count: usize) -> Self {
        Self(self.0.end..STATE_BIT_COUNT.min(self.0.end + bit_count))
    }

    fn format_comparison(&self, operator: &str, value: usize) -> String {
        if self.0.is_empty() { ALWAYS.into() } else { format!("{operator}({self}, {value})") }
    }

    fn format_all_set(&self) -> String {
        if self.0.is_empty() { ALWAYS.into() } else { format!("is_ones({self})") }
    }

    /// Returns an alternative for each of the first `members` that this field has a flag for, and the other members.
    fn format_flagged<'a>(&self, members: &'a [String], continuation: Rule) -> (Vec<String>, &'a [String]) {
        let format_member = |(bit, member)| format!("{member} {continuation}::set_bit({bit}) %if bit_clear({bit})");
        (self.0.clone().zip(members).map(format_member).collect(), &members[self.0.len()..])
    }
}

impl fmt::Display for Field {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "[{}:{}]", self.0.start, self.0.end)
    }
}

struct StateLayout {
    optional_counter: Field,
    undeclared_counter: Field,
    ordered_counter: Field,
    required_flags: Field,
    optional_flags: Field,
}

impl StateLayout {
    fn new(shape: &ObjectShape, required_count: usize, optional_range: CountRange, is_strict: bool) -> Self {
        // A counter saturates, so one that has no maximum only needs to reach the minimum.
        let counter_limit = optional_range.max.map_or(optional_range.min, |max| max.max(1));
        let optional_counter = Field(0..counter_limit.bit_width() as usize);

        let limits_undeclared = required_count > 0 && !shape.additional_properties.is_empty();
        let undeclared_limit = if limits_undeclared { MAX_EARLY_UNDECLARED_COUNT } else { 0 };
        let undeclared_counter = optional_counter.allocate_next(undeclared_limit.bit_width() as usize);

        let has_ordered_properties = is_strict || undeclared_counter.0.end + required_count > STATE_BIT_COUNT;
        let ordered_bit_count = if has_ordered_properties { required_count.bit_width() as usize } else { 0 };
        let ordered_counter = undeclared_counter.allocate_next(ordered_bit_count);
        let required_flags = ordered_counter.allocate_next(if is_strict { 0 } else { required_count });
        let optional_flags = required_flags.allocate_next(shape.properties.len() - required_count);
        Self { optional_counter, undeclared_counter, ordered_counter, required_flags, optional_flags }
    }
}

/// Adds the rule for the objects of `shape`.
pub fn add_object_rule(
    builder: &mut LarkBuilder,
    shape: &ObjectShape,
    members: Members,
    punctuation: Punctuation,
    is_strict: bool,
) -> Rule {
    let has_required_properties = shape.properties.iter().any(|property| property.is_required);
    let may_be_empty = !has_required_properties && shape.member_count.contains(0);

    let elements = if shape.member_count.max == Some(0) {
        None
    } else if !shape.properties.is_empty() {
        Some(format!("{}::0", add_member_rules(builder, shape, members, punctuation, is_strict)))
    } else if !members.additional_properties.is_empty() {
        // A map needs no state. That keeps its rule left-recursive, which an Earley parser handles at any length.
        let member = builder.add_choice(members.additional_properties);
        let elements = punctuation.format_elements(member, shape.member_count);
        elements.map(|elements| format!("{elements} {}", punctuation.close))
    } else {
        None
    };
    builder.add_rule(&punctuation.format_list(elements, may_be_empty))
}

/// Returns the parametric rule for one or more members and the closing bracket.
fn add_member_rules(
    builder: &mut LarkBuilder,
    shape: &ObjectShape,
    members: Members,
    punctuation: Punctuation,
    is_strict: bool,
) -> Rule {
    let mut required_members = Vec::new();
    let mut optional_members = Vec::new();
    for (property, member) in shape.properties.iter().zip(members.properties) {
        if property.is_required { &mut required_members } else { &mut optional_members }.push(member);
    }
    let optional_range = shape.member_count.subtract(required_members.len());
    let StateLayout { optional_counter, undeclared_counter, ordered_counter, required_flags, optional_flags } =
        StateLayout::new(shape, required_members.len(), optional_range, is_strict);
    let member_rule = builder.declare_rule();
    let continuation = builder.declare_rule();

    let (mut alternatives, ordered_members) = required_flags.format_flagged(&required_members, continuation);
    for (index, member) in ordered_members.iter().enumerate() {
        let is_next = ordered_counter.format_comparison("eq", index);
        alternatives.push(format!("{member} {continuation}::incr({ordered_counter}) %if {is_next}"));
    }
    let has_ordered = ordered_counter.format_comparison("eq", ordered_members.len());
    let has_required = format!("and({}, {has_ordered})", required_flags.format_all_set());

    let (mut optional_alternatives, repeatable_members) =
        optional_flags.format_flagged(&optional_members, continuation);
    optional_alternatives.extend(repeatable_members.iter().map(|member| format!("{member} {continuation}::_")));
    let undeclared_continuation = if undeclared_counter.0.is_empty() {
        format!("{continuation}::_")
    } else {
        let is_below_limit = undeclared_counter.format_comparison("lt", MAX_EARLY_UNDECLARED_COUNT);
        format!("{continuation}::incr({undeclared_counter}) %if or({has_required}, {is_below_limit})")
    };
    let undeclared_members = members.additional_properties;
    optional_alternatives.extend(undeclared_members.iter().map(|member| format!("{member} {undeclared_continuation}")));

    // llguidance drops the increment from a rule whose only condition is `true`, so no maximum is written `>= 0`.
    let is_below_max = match optional_range.max {
        Some(max) => optional_counter.format_comparison("lt", max),
        None => optional_counter.format_comparison("ge", 0),
    };
    if optional_counter.0.is_empty() || optional_alternatives.is_empty() {
        alternatives.extend(optional_alternatives);
    } else {
        let optional_rule = builder.declare_rule();
        builder.define_parametric_rule(optional_rule, &optional_alternatives.join(" | "));
        alternatives.push(format!("{optional_rule}::incr({optional_counter}) %if {is_below_max}"));
    }
    builder.define_parametric_rule(member_rule, &alternatives.join(" | "));

    // A separator is only allowed if a member can follow it.
    let can_close = format!("and({has_required}, {})", optional_counter.format_comparison("ge", optional_range.min));
    let is_finite = repeatable_members.is_empty() && undeclared_members.is_empty();
    let is_exhausted = if is_finite { optional_flags.format_all_set() } else { NEVER.into() };
    let can_continue = format!("or(not({has_required}), and({is_below_max}, not({is_exhausted})))");
    let Punctuation { separator, close, .. } = punctuation;
    let expression = format!("{close} %if {can_close} | {separator} {member_rule}::_ %if {can_continue}");
    builder.define_parametric_rule(continuation, &expression);
    member_rule
}
