//! NVIDIA's driver: loading the kernels, and launching, recording and timing them.

#![allow(unsafe_code)]

use std::io::read_to_string;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};
use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute, CUresult};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaModule, CudaStream, DriverError, result,
};
use flate2::read::GzDecoder;
use lockstep_common::device::Declined;

const PTX: &[u8] = include_bytes!("../kernels/all.ptx.gz");

/// The kernels copy to shared memory asynchronously, which came with Ampere.
const AMPERE: i32 = 8;
const HOPPER: i32 = 9;
/// What a block may ask for on every GPU since Ampere.
const SHARED_BYTES: i32 = 96 << 10;

/// The first GPU that the driver shows.
pub struct Driver {
    pub name: String,
    pub multiprocessors: usize,
    /// All kernels run on it, in the order of their launches.
    pub stream: Arc<CudaStream>,
    /// Copies to and from the host while kernels run.
    pub copier: Arc<CudaStream>,
    module: Arc<CudaModule>,
    /// Whether a kernel is launched while the one before it still runs.
    overlaps_launches: bool,
}

#[derive(Clone)]
pub struct Kernel {
    function: CudaFunction,
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel with its arguments, ready to be queued.
pub struct Launch {
    kernel: Kernel,
    pub blocks: usize,
    arguments: Vec<u64>,
}

/// Checks that there is a driver and a GPU, without taking any of its memory.
pub fn find_gpu() -> Result<()> {
    let check = || {
        // SAFETY: it loads the driver's library, which is what the caller asks for.
        let has_driver = unsafe { sys::is_culib_present() };
        ensure!(has_driver, "this machine has no NVIDIA driver: libcuda.so.1 was not found");
        result::init().map_err(|error| match error.0 {
            CUresult::CUDA_ERROR_NO_DEVICE => anyhow!("the NVIDIA driver finds no GPU"),
            code => anyhow!("the NVIDIA driver does not start: {code:?}"),
        })
    };
    check().context("cannot compute on a GPU (--device cuda)")
}

/// Running out of memory leaves the device as good as before, once the job has been dropped.
pub fn decline_if_full(error: Error) -> Error {
    match error.downcast_ref() {
        Some(DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
            Declined("the job does not fit the GPU's free memory".to_owned()).into()
        }
        _ => error,
    }
}

impl Driver {
    pub fn open(may_overlap_launches: bool) -> Result<Self> {
        let context = CudaContext::new(0)?;
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        ensure!(
            major >= AMPERE,
            "{name} has compute capability {major}.{minor}, and {AMPERE}.0 (Ampere) is the least"
        );
        // SAFETY: `copier` touches a buffer only between the event that ends the kernels' use of it
        // and the next launch that uses it. All else happens on the one stream.
        unsafe { context.disable_event_tracking() };
        let mut ptx = read_to_string(GzDecoder::new(PTX))?;
        let overlaps_launches = may_overlap_launches && major >= HOPPER;
        if overlaps_launches {
            ptx = ptx.replace(".target sm_80", ".target sm_90").replace("// hopper:", "");
        }
        let module = context.load_module(ptx.into());
        let count = CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(Self {
            name,
            multiprocessors: context.attribute(count)? as usize,
            stream: context.new_stream()?,
            copier: context.new_stream()?,
            module: module.context("cannot load the kernels; they need driver 550 or later")?,
            overlaps_launches,
        })
    }

    pub fn kernel(&self, name: &str, threads: usize, shared_bytes: usize) -> Result<Kernel> {
        let function = self.module.load_function(name)?;
        let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(most, SHARED_BYTES)?;
        Ok(Kernel { function, threads, shared_bytes })
    }

    pub fn queue(&self, launches: &[Launch]) -> Result<()> {
        self.stream.context().bind_to_thread()?;
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        for Launch { kernel, blocks, arguments } in launches {
            let config = sys::CUlaunchConfig {
                gridDimX: (*blocks).try_into()?,
                gridDimY: 1,
                gridDimZ: 1,
                blockDimX: kernel.threads as u32,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: kernel.shared_bytes as u32,
                hStream: self.stream.cu_stream(),
                attrs: &raw mut overlap,
                numAttrs: self.overlaps_launches.into(),
            };
            let (function, mut list) =
                (kernel.function.cu_function(), [arguments.as_ptr().cast_mut().cast()]);
            // SAFETY: the driver copies the arguments before it returns. They are the kernel's own
            // structure, and their addresses are all on the device, which frees in stream order.
            unsafe {
                sys::cuLaunchKernelEx(&config, function, list.as_mut_ptr(), std::ptr::null_mut())
            }
            .result()?;
        }
        Ok(())
    }

    /// Records launches without running them. A replay needs no work by the host between them.
    pub fn record(&self, launches: &[Launch]) -> Result<CudaGraph> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let queued = self.queue(launches);
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        queued?;
        graph?.context("nothing was recorded")
    }

    /// The milliseconds that one replay takes.
    pub fn time(&self, launches: &[Launch]) -> Result<f32> {
        let graph = self.record(launches)?;
        let mark = || self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        // The first replay warms the caches, and keeps the device busy while the second is queued.
        graph.launch()?;
        let start = mark()?;
        graph.launch()?;
        Ok(start.elapsed_ms(&mark()?)?)
    }
}

impl Kernel {
    /// `arguments` must be the kernel's own structure.
    pub fn launch<T: Pod>(&self, blocks: usize, arguments: T) -> Launch {
        let arguments = bytemuck::pod_collect_to_vec(&[arguments]);
        Launch { kernel: self.clone(), blocks, arguments }
    }

    /// With at least so many threads in all.
    pub fn launch_threads<T: Pod>(&self, threads: usize, arguments: T) -> Launch {
        self.launch(threads.div_ceil(self.threads), arguments)
    }
}
