//! Tests of the components of fan-out search. The tests of training are in `lowbit-train`.

mod corpus;
mod encoder;
mod index;
mod model;

use lowbit::{CpuOptions, Isa};

use crate::fixtures::get_fixture_path;

pub fn get_fanout_fixture_path(name: &str) -> String {
    get_fixture_path(&format!("fanout/{name}"))
}

/// Yields `options` once for each instruction set that this CPU supports.
fn enumerate_isa_options(options: CpuOptions) -> impl Iterator<Item = CpuOptions> {
    Isa::list_available().map(move |isa| CpuOptions { isa: Some(isa), ..options })
}
