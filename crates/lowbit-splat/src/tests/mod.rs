//! Compares each stage with the reference implementation's outputs, and the quantized path with the precise one.

mod networks;
mod outputs;
mod photos;
mod pipeline;
mod support;
