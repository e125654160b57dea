//! The state that all [`Gpu`](crate::Gpu)s of one adapter share within a process, so that a second model compiles only
//! the kernels that the first has not used.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};

use lowbit_formats::{Error, Result};

use crate::driver::{CompiledKernel, Driver};
use crate::{Adapter, lock};

/// Keyed by the adapter's index. A context is closed when its last `Gpu` is dropped.
static OPEN_CONTEXTS: Mutex<BTreeMap<usize, Weak<Context>>> = Mutex::new(BTreeMap::new());

pub struct Context {
    pub adapter: Adapter,
    pub driver: Box<dyn Driver>,
    /// Keyed by a hash of the kernel, its variant and its block size.
    pub kernel_cache: Mutex<HashMap<u64, CompiledKernel>>,
    /// The estimated work that has been launched since the last submission.
    pub pending_macs: AtomicU64,
}

impl Context {
    pub fn new(adapter: Adapter, driver: Box<dyn Driver>) -> Arc<Self> {
        Arc::new(Self { adapter, driver, kernel_cache: Mutex::default(), pending_macs: AtomicU64::new(0) })
    }

    /// Returns the open context of the adapter `adapter_index`, or opens one if there is none or its device is lost.
    pub fn open_shared(adapter_index: usize) -> Result<Arc<Self>> {
        let mut open_contexts = lock(&OPEN_CONTEXTS);
        let open_context = open_contexts.get(&adapter_index).and_then(Weak::upgrade);
        if let Some(context) = open_context.filter(|context| !context.driver.is_lost()) {
            return Ok(context);
        }

        let adapter = Adapter::all().nth(adapter_index).ok_or_else(|| make_missing_adapter_error(adapter_index))?;
        let driver = adapter.open_driver()?;
        let context = Self::new(adapter, driver);
        open_contexts.insert(adapter_index, Arc::downgrade(&context));
        Ok(context)
    }
}

fn make_missing_adapter_error(adapter_index: usize) -> Error {
    match Adapter::all().count() {
        0 => {
            let reason = Adapter::get_cuda_unavailable_reason()
                .unwrap_or("no CUDA 12, Vulkan, Metal or DirectX 12 driver reports one");
            Error::Runtime(format!("there is no GPU to use: {reason}"))
        }
        adapter_count => {
            Error::Input(format!("there is no GPU {adapter_index}; valid indices are 0 to {}", adapter_count - 1))
        }
    }
}
