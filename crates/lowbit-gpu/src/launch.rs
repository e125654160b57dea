//! Kernel launches. Each variant of a kernel is compiled on its first launch and then cached.
//!
//! A kernel takes one struct declared with [`kernel_params!`], and one `#[comptime]` value that selects its variant.

use std::any::type_name;
use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};

use cubecl::ir::ContextExt;
use cubecl::ir::settings::Dim3;
use cubecl::prelude::*;
use lowbit_formats::{Error, Result};

use crate::driver::DeviceMemory;
use crate::ptx::PdlEnabled;
use crate::{Gpu, lock};

/// The maximum number of thread blocks along one grid axis that every driver supports.
pub const MAX_GRID_DIM: usize = 65_535;
/// Threads per block, for kernels that need no particular block size.
pub const DEFAULT_BLOCK_DIM: usize = 256;

/// The buffers and scalars of one launch, in declaration order.
#[derive(Default)]
pub struct Bindings<'a> {
    buffers: Vec<&'a DeviceMemory>,
    scalars: Vec<u32>,
}

/// A device-side type that can be passed to a kernel.
pub trait KernelParam: CubeType {
    /// The host-side value that the caller passes for this parameter.
    type Arg<'a>;

    /// Adds the parameter to the signature of the kernel that `builder` is building.
    fn declare_param(builder: &mut KernelBuilder) -> Self::ExpandType;

    /// Appends `arg` to `bindings`, in the order of [`KernelParam::declare_param`].
    fn bind_arg<'a>(arg: Self::Arg<'a>, bindings: &mut Bindings<'a>);
}

/// Maps a host-side argument struct to its device-side parameter struct.
pub trait KernelArgs<'a> {
    type Params: KernelParam<Arg<'a> = Self>;
}

/// `struct Params / Args { .. }` declares the device-side struct `Params` and its host-side counterpart `Args`.
///
/// A field is a `Box<[T]>` (device memory), a `usize`, an `f32`, or a nested `Params / Args` pair.
macro_rules! kernel_params {
    // The field types are spelled out, because `KernelParam::Arg<'a>` would make the struct invariant over `'a`.
    (@arg $lifetime:lifetime, Box<$item:ty>) => { &$lifetime $crate::driver::DeviceMemory };
    (@arg $lifetime:lifetime, $params:ident / $args:ident) => { $args<$lifetime> };
    (@arg $lifetime:lifetime, $scalar:ident) => { $scalar };
    ($(#[$doc:meta])* $visibility:vis struct $params:ident / $args:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ident $(<$item:ty>)? $(/ $nested_args:ident)?,)*
    }) => {
        $(#[$doc])*
        #[derive(CubeType)]
        $visibility struct $params {
            $($(#[$field_doc])* pub $field: $type$(<$item>)?,)*
        }

        #[derive(Clone, Copy)]
        $visibility struct $args<'a> {
            $(pub $field: kernel_params!(@arg 'a, $type $(<$item>)? $(/ $nested_args)?),)*
        }

        impl<'a> $crate::launch::KernelArgs<'a> for $args<'a> {
            type Params = $params;
        }

        impl $crate::launch::KernelParam for $params {
            type Arg<'a> = $args<'a>;

            fn declare_param(builder: &mut KernelBuilder) -> Self::ExpandType {
                type Expanded = <$params as CubeType>::ExpandType;
                Expanded { $($field: <$type$(<$item>)? as $crate::launch::KernelParam>::declare_param(builder),)* }
            }

            fn bind_arg<'a>(arg: $args<'a>, bindings: &mut $crate::launch::Bindings<'a>) {
                $(<$type$(<$item>)? as $crate::launch::KernelParam>::bind_arg(arg.$field, bindings);)*
            }
        }
    };
}
pub(crate) use kernel_params;

impl<T: CubePrimitive> KernelParam for Box<[T]> {
    type Arg<'a> = &'a DeviceMemory;

    fn declare_param(builder: &mut KernelBuilder) -> Self::ExpandType {
        <Self as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, builder)
    }

    fn bind_arg<'a>(memory: &'a DeviceMemory, bindings: &mut Bindings<'a>) {
        bindings.buffers.push(memory);
    }
}

impl KernelParam for usize {
    type Arg<'a> = usize;

    fn declare_param(builder: &mut KernelBuilder) -> Self::ExpandType {
        let word = u32::expand_scalar(builder);
        usize::__expand_cast_from(&builder.scope, word)
    }

    fn bind_arg(value: usize, bindings: &mut Bindings) {
        bindings.scalars.push(value.try_into().expect("sizes and offsets in device memory fit in u32"));
    }
}

/// An `f32` is passed as its bits, so that all scalars form one `u32` array.
impl KernelParam for f32 {
    type Arg<'a> = f32;

    fn declare_param(builder: &mut KernelBuilder) -> Self::ExpandType {
        let bits = u32::expand_scalar(builder);
        f32::__expand_reinterpret(&builder.scope, bits)
    }

    fn bind_arg(value: f32, bindings: &mut Bindings) {
        bindings.scalars.push(value.to_bits());
    }
}

/// The grid and block dimensions of a launch.
#[derive(Clone, Copy)]
pub struct LaunchConfig {
    /// Thread blocks along x, y and z.
    pub grid_dim: [usize; 3],
    /// Threads per block. Blocks are one-dimensional.
    pub block_dim: usize,
}

impl LaunchConfig {
    /// One thread per matrix element. Its row is `CUBE_POS_Y` and its column is `ABSOLUTE_POS_X`.
    pub fn from_matrix_shape(row_count: usize, column_count: usize) -> Self {
        Self { grid_dim: [column_count.div_ceil(DEFAULT_BLOCK_DIM), row_count, 1], block_dim: DEFAULT_BLOCK_DIM }
    }

    /// At least `block_count` blocks, spread over x and y so that the count may exceed [`MAX_GRID_DIM`]. Kernels use
    /// [`get_linear_block_index`].
    pub fn from_block_count(block_count: usize, block_dim: usize) -> Self {
        let grid_dim_y = block_count.div_ceil(MAX_GRID_DIM).max(1);
        Self { grid_dim: [block_count.div_ceil(grid_dim_y), grid_dim_y, 1], block_dim }
    }

    /// At least `thread_count` threads. Kernels use [`get_linear_thread_index`].
    pub fn from_thread_count(thread_count: usize) -> Self {
        Self::from_block_count(thread_count.div_ceil(DEFAULT_BLOCK_DIM), DEFAULT_BLOCK_DIM)
    }
}

#[cube]
pub fn get_linear_block_index() -> usize {
    CUBE_POS_Y as usize * CUBE_COUNT_X as usize + CUBE_POS_X as usize
}

#[cube]
pub fn get_linear_thread_index() -> usize {
    get_linear_block_index() * CUBE_DIM_X as usize + UNIT_POS_X as usize
}

type ExpandedParams<'a, A> = <<A as KernelArgs<'a>>::Params as CubeType>::ExpandType;

impl Gpu {
    /// Enqueues `kernel`, which is the `expand` function of a `#[cube]` function. An empty grid launches nothing.
    pub(crate) fn launch_kernel<'a, K, A, V>(&self, kernel: K, variant: V, config: LaunchConfig, args: A) -> Result<()>
    where
        K: FnOnce(&Scope, ExpandedParams<'a, A>, V),
        A: KernelArgs<'a>,
        V: Hash,
    {
        if config.grid_dim.contains(&0) {
            return Ok(());
        }
        let name = type_name::<K>().rsplit("::").nth(1).unwrap_or("kernel");
        if let Some(block_count) = config.grid_dim.into_iter().find(|&block_count| block_count > MAX_GRID_DIM) {
            return Err(Error::Runtime(format!(
                "kernel {name}: grid dimension {block_count} exceeds the maximum of {MAX_GRID_DIM} thread blocks"
            )));
        }

        let mut hasher = DefaultHasher::new();
        (type_name::<K>(), &variant, config.block_dim).hash(&mut hasher);
        let mut kernel_cache = lock(&self.context.kernel_cache);
        let compiled_kernel = match kernel_cache.entry(hasher.finish()) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let block_dim = Dim3::new_1d(config.block_dim as u32);
                let settings = KernelSettings::new(block_dim, ExecutionMode::Unchecked, AddressType::U32);
                let mut builder = KernelBuilder::new(settings.kernel_name(name));
                builder.ctx_mut().set_aux_ty(PdlEnabled(self.driver().supports_pdl()));
                let params = A::Params::declare_param(&mut builder);
                kernel(&builder.scope, params, variant);
                entry.insert(self.driver().compile_kernel(builder.build())?)
            }
        };

        let mut bindings = Bindings::default();
        A::Params::bind_arg(args, &mut bindings);
        let Bindings { buffers, mut scalars } = bindings;
        buffers.iter().try_for_each(|memory| memory.check_allocated())?;
        scalars.resize(scalars.len().next_multiple_of(2) + buffers.len().next_multiple_of(2), 0);
        let grid_dim = config.grid_dim.map(|block_count| block_count as u32);
        self.driver().launch_kernel(compiled_kernel, grid_dim, &buffers, &scalars)
    }
}
