//! Locates fixtures, and makes temporary copies of them that a test can modify.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use lowbit_formats::files::read_json;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub const CONFIG_FILE: &str = "config.json";
pub const WEIGHTS_FILE: &str = "model.safetensors";
const MIN_MODEL_FIXTURE_COUNT: usize = 28;
const EXPECTED_FILE: &str = "expected.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// Returns the path of a fixture. It is absolute, so that it is never mistaken for a Hugging Face repository name.
pub fn get_fixture_path(name: &str) -> String {
    format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))
}

/// Lists the fixtures that are language models with reference logits.
pub fn list_model_fixtures() -> Vec<String> {
    let is_model = |name: &String| {
        [CONFIG_FILE, EXPECTED_FILE].iter().all(|file| Path::new(&get_fixture_path(name)).join(file).exists())
    };
    let names = Vec::from_iter(list_directory_names("").into_iter().filter(is_model));
    assert!(names.len() >= MIN_MODEL_FIXTURE_COUNT, "fixtures are missing: {names:?}");
    names
}

/// Lists the entries of the fixture directory `name`, in sorted order.
pub fn list_directory_names(name: &str) -> Vec<String> {
    let entries = fs::read_dir(get_fixture_path(name)).unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Reads every file in `directory` into a map from file name to contents.
pub fn read_directory_files(directory: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], bytes: Vec<u8>) -> Self {
        Self { dtype, shape: shape.into(), bytes }
    }

    pub fn scalar(value: f32) -> Self {
        Self::new(Dtype::F32, &[], value.to_le_bytes().into())
    }

    pub fn from_floats(shape: &[usize], values: &[f32]) -> Self {
        Self::new(Dtype::F32, shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
    }

    /// Returns the values of an F32 tensor.
    pub fn to_floats(&self) -> Vec<f32> {
        self.bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect()
    }
}

pub type Tensors = BTreeMap<String, Tensor>;

pub fn read_tensors(path: impl AsRef<Path>) -> Tensors {
    let to_owned =
        |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
    let file = fs::read(path).unwrap();
    SafeTensors::deserialize(&file).unwrap().iter().map(|(name, view)| (name.into(), to_owned(view))).collect()
}

/// A temporary directory that is deleted when it is dropped.
pub struct TestDirectory(TempDir);

impl TestDirectory {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    /// Copies the fixture `name` together with the 256-token tokenizer.
    pub fn from_fixture(name: &str) -> Self {
        let files = [name, "tokenizer"].map(get_fixture_path).into_iter().flat_map(read_directory_files);
        files.fold(Self::empty(), |directory, (name, bytes)| directory.with_file(&name, bytes))
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    pub fn join(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    pub fn read_file(&self, name: &str) -> Vec<u8> {
        fs::read(self.join(name)).unwrap()
    }

    pub fn read_config(&self) -> Value {
        read_json(&self.0.path().join(CONFIG_FILE)).unwrap()
    }

    pub fn with_file(self, name: &str, bytes: impl AsRef<[u8]>) -> Self {
        fs::write(self.join(name), bytes).unwrap();
        self
    }

    pub fn without_file(self, name: &str) -> Self {
        fs::remove_file(self.join(name)).unwrap();
        self
    }

    /// Applies `overrides` to the config. A null value removes a key.
    pub fn with_config(self, overrides: Value) -> Self {
        let mut config: serde_json::Map<_, _> = serde_json::from_slice(&self.read_file(CONFIG_FILE)).unwrap();
        for (key, value) in overrides.as_object().unwrap() {
            if value.is_null() {
                config.remove(key).unwrap();
            } else {
                config.insert(key.clone(), value.clone());
            }
        }
        self.with_file(CONFIG_FILE, Value::Object(config).to_string())
    }

    pub fn with_tensors(self, name: &str, tensors: &Tensors) -> Self {
        let views = tensors.iter().map(|(name, Tensor { dtype, shape, bytes })| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        self.with_file(name, safetensors::serialize(views, None).unwrap())
    }

    /// Applies `edit` to the tensors of an unsharded checkpoint.
    pub fn edit_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let mut tensors = read_tensors(self.join(WEIGHTS_FILE));
        edit(&mut tensors);
        self.with_tensors(WEIGHTS_FILE, &tensors)
    }
}
