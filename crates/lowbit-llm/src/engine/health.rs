//! Detects the failure of the engine's device.

use std::sync::{Arc, OnceLock};

use lowbit_compute::Device;
use lowbit_formats::{Error, Result};

/// The device's failure, which is permanent. Clones share it.
#[derive(Clone, Default)]
pub struct DeviceStatus {
    failure_message: Arc<OnceLock<String>>,
}

impl DeviceStatus {
    /// Returns [`Error::DeviceLost`] if the device has failed.
    pub fn check_failure(&self) -> Result<()> {
        self.failure_message.get().map_or(Ok(()), |message| Err(Error::DeviceLost(message.clone())))
    }

    fn record_failure(&self, error: &Error) {
        self.failure_message.get_or_init(|| {
            tracing::error!(%error, "the device has failed");
            format!("the device has failed: {error}")
        });
    }
}

/// Updates a [`DeviceStatus`] from the scheduler thread.
pub struct DeviceMonitor<D: Device> {
    status: DeviceStatus,
    /// One value, allocated in advance so that a probe needs no device memory.
    probe_buffer: D::Buffer,
}

impl<D: Device> DeviceMonitor<D> {
    pub fn new(device: &D, status: DeviceStatus) -> Self {
        let mut probe_buffer = D::Buffer::default();
        device.upload(&[0.0], 1, &mut probe_buffer);
        Self { status, probe_buffer }
    }

    /// Reads from `device`. Once the device has failed, every download fails.
    pub fn probe_device(&self, device: &D) {
        if let Err(error) = device.download(&self.probe_buffer, 0..1, &mut Vec::new()) {
            self.status.record_failure(&error);
        }
    }

    /// Determines whether the `error` of a step is a failure of `device`, or only of a request.
    pub fn inspect_step_error(&self, device: &D, error: &Error) {
        match error {
            Error::DeviceLost(_) => self.status.record_failure(error),
            _ => self.probe_device(device),
        }
    }
}
