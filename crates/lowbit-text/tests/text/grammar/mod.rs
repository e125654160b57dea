//! Tests of constrained decoding. `scripts/make_schema_fixtures.py` generates the classified instances.

mod calls;
mod formats;
mod limits;
mod reasoning;
mod schema_suite;
mod schemas;
mod support;
mod templates;

pub use templates::{check_acceptance, check_random_walks};
