//! The driver for Vulkan, Metal and DirectX, through wgpu.

use std::mem::take;
use std::sync::{Arc, Mutex, OnceLock, mpsc};

use bytemuck::{cast_slice, cast_slice_mut};
use cubecl::Compiler;
use cubecl::future::block_on;
use cubecl::prelude::KernelDefinition;
use cubecl::wgpu::WgslCompiler;
use lowbit_formats::Result;
use wgpu::{BufferUsages, DeviceType};

use super::{
    BYTES_PER_WORD, CompiledKernel, DeviceMemory, Driver, downcast_handle, make_allocation_error, make_compile_error,
    make_driver_error, make_size_limit_error, to_megabytes,
};
use crate::lock;

const MAX_LAUNCHES_PER_SUBMISSION: usize = 16;
/// The space for the scalar arguments of one launch. It is a multiple of every GPU's buffer offset alignment.
const SCALAR_BYTES_PER_LAUNCH: usize = 256;
/// A larger upload is submitted at once, because wgpu holds its staging memory until its submission completes.
const MAX_DEFERRED_UPLOAD_WORDS: usize = 1 << 16;

pub struct WebGpuDriver {
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// `[MAX_LAUNCHES_PER_SUBMISSION, SCALAR_BYTES_PER_LAUNCH]`
    scalar_buffer: wgpu::Buffer,
    pending_launches: Mutex<Vec<PendingLaunch>>,
    /// The first error that wgpu reported through a callback. Results after it are invalid.
    first_error: Arc<OnceLock<String>>,
}

struct WebGpuKernel {
    pipeline: wgpu::ComputePipeline,
    bind_group_layout: wgpu::BindGroupLayout,
}

struct PendingLaunch {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    grid_dim: [u32; 3],
    scalars: [u32; SCALAR_BYTES_PER_LAUNCH / BYTES_PER_WORD],
}

/// Returns discrete GPUs first, and software implementations last.
pub fn list_adapters() -> Vec<wgpu::Adapter> {
    let backends = wgpu::Backends::PRIMARY;
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });

    let mut adapters = block_on(instance.enumerate_adapters(backends));
    adapters.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu | DeviceType::VirtualGpu | DeviceType::Other => 1,
        DeviceType::Cpu => 2,
    });
    adapters
}

impl WebGpuDriver {
    pub fn new(adapter: &wgpu::Adapter) -> Result<Self> {
        let descriptor = wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
        let (device, queue) = block_on(adapter.request_device(&descriptor)).map_err(make_driver_error)?;

        let first_error = Arc::new(OnceLock::new());
        let error_slot = first_error.clone();
        device.on_uncaptured_error(Arc::new(move |error| record_error(&error_slot, error.to_string())));
        let error_slot = first_error.clone();
        device.set_device_lost_callback(move |_, message| {
            record_error(&error_slot, format!("the device was lost: {message}"));
        });

        let scalar_bytes = MAX_LAUNCHES_PER_SUBMISSION * SCALAR_BYTES_PER_LAUNCH;
        let scalar_buffer = create_buffer(&device, scalar_bytes, BufferUsages::STORAGE);
        Ok(Self { device, queue, scalar_buffer, pending_launches: Mutex::default(), first_error })
    }

    fn check_error(&self) -> Result<()> {
        self.first_error.get().map_or(Ok(()), |message| Err(make_driver_error(message)))
    }

    fn submit_launches(&self, launches: &mut Vec<PendingLaunch>) {
        if launches.is_empty() {
            return;
        }
        let scalars = Vec::from_iter(launches.iter().map(|launch| launch.scalars));
        self.queue.write_buffer(&self.scalar_buffer, 0, cast_slice(&scalars));

        let mut encoder = self.device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for PendingLaunch { pipeline, bind_group, grid_dim: [x, y, z], .. } in take(launches) {
            pass.set_pipeline(&pipeline);
            pass.set_bind_group(0, &bind_group, &[]);
            pass.dispatch_workgroups(x, y, z);
        }
        drop(pass);
        self.queue.submit([encoder.finish()]);
    }
}

fn record_error(first_error: &OnceLock<String>, message: String) {
    if let Err(message) = first_error.set(message) {
        tracing::debug!(error = message, "wgpu reported another error after the first");
    }
}

fn create_buffer(device: &wgpu::Device, byte_count: usize, usage: BufferUsages) -> wgpu::Buffer {
    let usage = usage | BufferUsages::COPY_DST;
    let size = byte_count as u64;
    device.create_buffer(&wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false })
}

fn get_buffer(memory: &DeviceMemory) -> &wgpu::Buffer {
    memory.get_handle()
}

impl Driver for WebGpuDriver {
    fn get_max_allocation_words(&self) -> usize {
        let limits = self.device.limits();
        let max_bytes = limits.max_buffer_size.min(limits.max_storage_buffer_binding_size);
        (max_bytes / BYTES_PER_WORD as u64).min(u32::MAX.into()) as usize
    }

    fn allocate_words(&self, word_count: usize) -> Result<DeviceMemory> {
        if word_count > self.get_max_allocation_words() {
            return Err(make_size_limit_error(word_count, self.get_max_allocation_words()));
        }

        let error_scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC;
        let buffer = create_buffer(&self.device, BYTES_PER_WORD * word_count, usage);
        if let Some(error) = block_on(error_scope.pop()) {
            let reason = match self.device.generate_allocator_report() {
                Some(report) => format!("{:.0} MB are in use", to_megabytes(report.total_allocated_bytes as usize)),
                None => error.to_string(),
            };
            return Err(make_allocation_error(word_count, reason));
        }

        self.check_error()?;
        Ok(DeviceMemory::new(buffer, word_count))
    }

    fn upload_words(&self, words: &[u32], destination: &DeviceMemory, offset: usize) -> Result<()> {
        // wgpu runs a write before the launches of the next submission, so earlier launches must be submitted first.
        self.submit_pending();
        self.queue.write_buffer(get_buffer(destination), (BYTES_PER_WORD * offset) as u64, cast_slice(words));
        if words.len() > MAX_DEFERRED_UPLOAD_WORDS {
            self.queue.submit([]);
        }
        self.check_error()
    }

    fn download_words(&self, source: &DeviceMemory, offset: usize, output: &mut [u32]) -> Result<()> {
        self.submit_pending();
        let staging = create_buffer(&self.device, size_of_val(output), BufferUsages::MAP_READ);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(
            get_buffer(source),
            (BYTES_PER_WORD * offset) as u64,
            &staging,
            0,
            staging.size(),
        );
        self.queue.submit([encoder.finish()]);

        let (sender, receiver) = mpsc::channel();
        // Sending fails only if this function has already returned another error.
        staging.map_async(wgpu::MapMode::Read, .., move |map_result| drop(sender.send(map_result)));
        self.device.poll(wgpu::PollType::wait_indefinitely()).map_err(make_driver_error)?;
        self.check_error()?;
        receiver.recv().map_err(make_driver_error)?.map_err(make_driver_error)?;

        cast_slice_mut(output).copy_from_slice(&staging.get_mapped_range(..).map_err(make_driver_error)?);
        Ok(())
    }

    fn compile_kernel(&self, definition: KernelDefinition) -> Result<CompiledKernel> {
        let name = definition.settings.kernel_name.clone();
        let shader = WgslCompiler.compile(definition, &Default::default()).map_err(make_compile_error)?;

        // The layout is explicit, because an inferred one would omit the buffers that this variant never accesses.
        let scalar_binding = shader.buffers.len();
        let entries = Vec::from_iter((0..=scalar_binding).map(|binding| wgpu::BindGroupLayoutEntry {
            binding: binding as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: binding == scalar_binding },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        }));
        let bind_group_layout =
            self.device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries });
        let pipeline_layout =
            wgpu::PipelineLayoutDescriptor { bind_group_layouts: &[Some(&bind_group_layout)], ..Default::default() };

        let source = wgpu::ShaderSource::Wgsl(shader.to_string().into());
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&name),
            layout: Some(&self.device.create_pipeline_layout(&pipeline_layout)),
            module: &self.device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });

        self.check_error()?;
        Ok(Box::new(WebGpuKernel { pipeline, bind_group_layout }))
    }

    fn launch_kernel(
        &self,
        kernel: &CompiledKernel,
        grid_dim: [u32; 3],
        buffers: &[&DeviceMemory],
        scalars: &[u32],
    ) -> Result<()> {
        let WebGpuKernel { pipeline, bind_group_layout: layout } = downcast_handle(&**kernel);
        let pending_launches = &mut lock(&self.pending_launches);

        let scalar_resource = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.scalar_buffer,
            offset: (pending_launches.len() * SCALAR_BYTES_PER_LAUNCH) as u64,
            size: wgpu::BufferSize::new(SCALAR_BYTES_PER_LAUNCH as u64),
        });
        let resources = buffers.iter().map(|memory| get_buffer(memory).as_entire_binding()).chain([scalar_resource]);
        let entries =
            Vec::from_iter((0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }));
        let bind_group =
            self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries: &entries });

        let mut launch = PendingLaunch { pipeline: pipeline.clone(), bind_group, grid_dim, scalars: [0; _] };
        launch.scalars[..scalars.len()].copy_from_slice(scalars);
        pending_launches.push(launch);
        if pending_launches.len() == MAX_LAUNCHES_PER_SUBMISSION {
            self.submit_launches(pending_launches);
        }
        self.check_error()
    }

    fn submit_pending(&self) {
        self.submit_launches(&mut lock(&self.pending_launches));
    }

    fn supports_pdl(&self) -> bool {
        false
    }

    fn is_lost(&self) -> bool {
        self.first_error.get().is_some()
    }

    fn get_free_bytes(&self) -> Option<usize> {
        None
    }
}
