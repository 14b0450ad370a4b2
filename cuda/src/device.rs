//! The GPU: its kernels, and the ways to launch them and to time them.

#![allow(unsafe_code)]

use std::io::read_to_string;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};
use bytemuck::Pod;
use cudarc::driver::sys::{
    self, CUevent_flags, CUgraphInstantiate_flags, CUresult, CUstreamCaptureMode,
};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaModule, CudaStream, DeviceRepr, DriverError,
    LaunchConfig, PushKernelArg, ValidAsZeroBits,
};
use flate2::read::GzDecoder;

const PTX: &[u8] = include_bytes!("../kernels/all.ptx.gz");
const TILES: &str = include_str!("../kernels/tiles.txt");

/// The kernels copy to shared memory asynchronously, which came with Ampere.
const OLDEST_CAPABILITY: i32 = 8;

/// The first GPU that the driver shows. Clones share it.
#[derive(Clone)]
pub struct Device {
    /// All kernels run on it, in the order of their launches.
    pub(crate) stream: Arc<CudaStream>,
    /// Fetches what one run has left while the next is under way.
    pub(crate) fetcher: Arc<CudaStream>,
    pub(crate) kernels: Kernels,
    pub(crate) multiprocessors: usize,
    name: String,
}

#[derive(Clone)]
pub(crate) struct Kernels {
    pub draw: Kernel,
    pub inputs: Kernel,
    pub loss: Kernel,
    pub transpose: Kernel,
    pub repack: Kernel,
    /// The largest first.
    pub layer: Vec<Tile>,
    pub gradient: Vec<Tile>,
}

#[derive(Clone)]
pub(crate) struct Kernel {
    function: CudaFunction,
    pub threads: usize,
}

/// A matrix product's kernel, with the part of the product that one of its blocks computes.
#[derive(Clone)]
pub(crate) struct Tile {
    pub kernel: Kernel,
    height: usize,
    width: usize,
}

/// Tells cudarc what `Pod` promises already.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Plain<T>(pub T);

// SAFETY: a `Pod` is plain bytes.
unsafe impl<T: Pod> DeviceRepr for Plain<T> {}
// SAFETY: and any bytes are a `Pod`.
unsafe impl<T: Pod> ValidAsZeroBits for Plain<T> {}

impl Device {
    pub fn open() -> Result<Self> {
        Self::try_open().context("cannot compute on a GPU (--device cuda)")
    }

    fn try_open() -> Result<Self> {
        // SAFETY: it loads the driver's library, which is what the caller asks for.
        let has_driver = unsafe { sys::is_culib_present() };
        ensure!(has_driver, "this machine has no NVIDIA driver: libcuda.so.1 was not found");
        let context = CudaContext::new(0).map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_NO_DEVICE => anyhow!("the NVIDIA driver finds no GPU"),
            _ => error.into(),
        })?;
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        ensure!(
            major >= OLDEST_CAPABILITY,
            "{name} has compute capability {major}.{minor}, and {OLDEST_CAPABILITY}.0 (Ampere) is the least"
        );
        // SAFETY: `fetcher` reads a buffer only between the event that ends its writing and the next
        // launch that writes it. All else happens on the one stream.
        unsafe { context.disable_event_tracking() };
        let module = context.load_module(read_to_string(GzDecoder::new(PTX))?.into());
        let module = module
            .context("the driver does not take the kernels; it must be of release 550 or later")?;
        let kernels = Kernels {
            draw: Kernel::load(&module, "draw", 128)?,
            inputs: Kernel::load(&module, "inputs", 128)?,
            loss: Kernel::load(&module, "loss", 32)?,
            transpose: Kernel::load(&module, "transpose", 256)?,
            repack: Kernel::load(&module, "repack", 256)?,
            layer: Tile::load_all(&module, "layer")?,
            gradient: Tile::load_all(&module, "gradient")?,
        };
        let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        let multiprocessors = context.attribute(count)? as usize;
        let (stream, fetcher) = (context.new_stream()?, context.new_stream()?);
        Ok(Self { stream, fetcher, kernels, multiprocessors, name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// This device with one shape of tile to choose from, for every shape. All give the same bits.
    pub fn with_each_tile(&self) -> impl Iterator<Item = Self> {
        let Kernels { layer, gradient, .. } = &self.kernels;
        layer.iter().zip(gradient.iter().cycle()).map(|(layer, gradient)| {
            let (layer, gradient) = (vec![layer.clone()], vec![gradient.clone()]);
            Self { kernels: Kernels { layer, gradient, ..self.kernels.clone() }, ..self.clone() }
        })
    }

    /// `arguments` must be the kernel's own structure, with addresses from a living `Memory`.
    pub(crate) fn launch<T: Pod>(
        &self,
        kernel: &Kernel,
        blocks: usize,
        arguments: T,
    ) -> Result<()> {
        let config = LaunchConfig {
            grid_dim: (blocks.try_into()?, 1, 1),
            block_dim: (kernel.threads as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        // SAFETY: the callers are in this crate and keep to the above. The stream frees memory only
        // after the launches before, and no kernel is given an address on the host.
        unsafe {
            self.stream.launch_builder(&kernel.function).arg(&Plain(arguments)).launch(config)
        }?;
        Ok(())
    }

    /// Records launches without running them. A replay needs no work by the host between them.
    pub(crate) fn record(&self, launch: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        self.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let launched = launch();
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        launched?;
        graph?.context("nothing was recorded")
    }

    /// Runs the launches a few times, and returns a measure of how long they take.
    pub(crate) fn time(&self, launch: impl Fn() -> Result<()>) -> Result<f32> {
        let graph = self.record(|| (0..3).try_for_each(|_| launch()))?;
        let mark = || self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT));
        // The first replay warms the caches, and keeps the device busy while the second is queued.
        graph.launch()?;
        let start = mark()?;
        graph.launch()?;
        Ok(start.elapsed_ms(&mark()?)?)
    }
}

/// Whether the device is as good as before, once what was allocated for the job has been dropped.
pub fn is_out_of_memory(error: &Error) -> bool {
    error.downcast_ref() == Some(&DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY))
}

impl Kernel {
    fn load(module: &Arc<CudaModule>, name: &str, threads: usize) -> Result<Self> {
        Ok(Self { function: module.load_function(name)?, threads })
    }
}

impl Tile {
    fn load_all(module: &Arc<CudaModule>, kind: &str) -> Result<Vec<Self>> {
        let rows = TILES.lines().filter_map(|line| line.strip_prefix("TILE(")?.strip_suffix(')'));
        let load = |row: &str| {
            let sizes: Vec<usize> = row.split(", ").flat_map(str::parse).collect();
            let (down, across, warps_down, warps_across) = (sizes[0], sizes[1], sizes[2], sizes[3]);
            let kernel =
                Kernel::load(module, &row.replace(", ", "_"), 32 * warps_down * warps_across)?;
            Ok(Self { kernel, height: 4 * down * warps_down, width: 8 * across * warps_across })
        };
        rows.filter(|row| row.starts_with(kind)).map(load).collect()
    }

    /// For a product of this size.
    pub fn blocks(&self, height: u32, width: u32) -> usize {
        (height as usize).div_ceil(self.height) * (width as usize).div_ceil(self.width)
    }
}
