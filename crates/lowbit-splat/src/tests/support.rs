//! Fixtures and assertions that the test modules share.

use std::fs;
use std::path::PathBuf;

use lowbit_compute::{Cpu, CpuOptions, Extent};
use lowbit_formats::checkpoint::SafetensorsFile;

use crate::networks::host::{FloatImage, TokenMatrix};
use crate::{FileFormat, Model, Photo, Splats};

/// The maximum absolute difference between the precise path and the reference implementation.
pub const TOLERANCE: f32 = 2e-4;
/// The number of Gaussians in each reference output file.
pub const REFERENCE_GAUSSIAN_COUNT: usize = 1536;
pub const PLY_BYTES_PER_GAUSSIAN: usize = 68;

pub fn get_fixture_path(name: &str) -> PathBuf {
    PathBuf::from_iter([env!("CARGO_MANIFEST_DIR"), "../../tests/fixtures/splat", name])
}

pub fn open_model() -> Model {
    Model::open_directory(&get_fixture_path("model"), None).unwrap()
}

pub fn open_input_photo() -> Photo {
    Photo::open(get_fixture_path("cases/input.png")).unwrap()
}

pub fn create_cpu(precise: bool) -> Cpu {
    Cpu::new(CpuOptions { threads: Some(2), isa: None, precise }).unwrap()
}

/// The reference implementation's inputs (`in.*`), intermediates (`mid.*`) and outputs (`out.*`) for one stage.
pub struct ReferenceCase {
    pub file: SafetensorsFile,
}

impl ReferenceCase {
    pub fn open(name: &str) -> Self {
        Self { file: SafetensorsFile::open(&get_fixture_path(&format!("cases/{name}.safetensors"))).unwrap() }
    }

    pub fn read_bytes(&self, name: &str) -> Vec<u8> {
        self.file.get_tensor(name).unwrap().read_values(&[safetensors::Dtype::U8]).unwrap()
    }

    pub fn read_floats(&self, name: &str) -> Vec<f32> {
        self.file.get_tensor(name).unwrap().read_floats().unwrap()
    }

    pub fn read_points(&self, name: &str) -> Vec<[f32; 3]> {
        self.read_floats(name).as_chunks().0.to_vec()
    }

    pub fn read_tokens(&self, name: &str) -> TokenMatrix {
        let channel_count = *self.file.get_tensor(name).unwrap().shape().last().unwrap();
        TokenMatrix { values: self.read_floats(name), channel_count }
    }

    /// Reads a tensor of shape `[1, 3, height, width]`, and transposes it to channels-last.
    pub fn read_image(&self, name: &str) -> FloatImage {
        let &[.., height, width] = self.file.get_tensor(name).unwrap().shape() else {
            panic!("the tensor {name} has fewer than two axes")
        };
        let planes = self.read_floats(name);
        let values = (0..planes.len()).map(|index| planes[index % 3 * height * width + index / 3]).collect();
        FloatImage { values, extent: Extent { height, width } }
    }
}

pub fn serialize_splats(splats: &Splats, format: FileFormat) -> Vec<u8> {
    let mut bytes = Vec::new();
    splats.write(format, &mut bytes).unwrap();
    bytes
}

pub fn parse_floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().map(|&chunk| f32::from_le_bytes(chunk)).collect()
}

#[track_caller]
pub fn assert_all_close(actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    assert!(!actual.is_empty());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= tolerance, "value {index} is {actual}; expected {expected}");
    }
}

#[track_caller]
pub fn assert_ply_matches_reference(splats: &Splats, case_name: &str) {
    let actual = serialize_splats(splats, FileFormat::Ply);
    let expected = fs::read(get_fixture_path(&format!("cases/{case_name}.ply"))).unwrap();
    let header_length = expected.len() - REFERENCE_GAUSSIAN_COUNT * PLY_BYTES_PER_GAUSSIAN;

    assert_eq!(actual[..header_length], expected[..header_length]);
    assert_all_close(&parse_floats(&actual[header_length..]), &parse_floats(&expected[header_length..]), TOLERANCE);
}
