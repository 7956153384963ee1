//! Safe wrappers of what is used of Vulkan.

mod commands;
mod memory;
mod pipeline;
mod queue;

use crate::card::{Abilities, Card};
use ash::{ext, khr, vk};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use strata_ops::{Error, Result};

pub use commands::Dispatch;
pub use memory::{Buffer, Place};
pub use pipeline::Pipeline;
pub use queue::Queue;

/// The loader, and the one instance, which lives as long as the process.
pub struct Instance {
    pub entry: ash::Entry,
    pub raw: ash::Instance,
}

pub fn instance() -> std::result::Result<&'static Instance, String> {
    static INSTANCE: LazyLock<std::result::Result<Instance, String>> = LazyLock::new(|| {
        // SAFETY: the library of that name is the Vulkan loader.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| "no Vulkan library is installed")?;
        let application = vk::ApplicationInfo::default().application_name(c"Strata").api_version(vk::API_VERSION_1_3);
        // SAFETY: the description is complete.
        let raw =
            unsafe { entry.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None) };
        Ok(Instance { raw: raw.map_err(|error| format!("no Vulkan driver is installed ({error:?})"))?, entry })
    });
    INSTANCE.as_ref().map_err(String::clone)
}

/// For `map_err`, with the call that failed.
fn failed(call: &'static str) -> impl FnOnce(vk::Result) -> Error {
    move |code| match code {
        vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => Error::OutOfMemory(format!("{call}: {code:?}")),
        vk::Result::ERROR_DEVICE_LOST => {
            Error::Device(format!("the GPU was lost, as after a reset of its driver ({call}: {code:?})"))
        }
        _ => Error::Device(format!("{call}: {code:?}")),
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One of the device's own queues.
struct Engine {
    family: u32,
    queue: Mutex<vk::Queue>,
    /// Command buffers that are not in use, each with a pool of its own.
    idle: Mutex<Vec<(vk::CommandPool, vk::CommandBuffer)>>,
}

/// A logical device.
pub struct Context {
    raw: ash::Device,
    pub abilities: Abilities,
    host_memory: ext::external_memory_host::Device,
    memory: vk::PhysicalDeviceMemoryProperties,
    heap: usize,
    /// The first runs kernels. The last only copies, beside it, where the card has such an engine.
    engines: Vec<Engine>,
    /// Every kernel takes push constants, and nothing else.
    layout: vk::PipelineLayout,
    sets_subgroup: bool,
    /// Whether a thread that waits for it may spin, which would starve a software driver.
    spins: bool,
    nanoseconds_in_tick: f64,
    buffers: memory::Directory,
    argument_pages: memory::Pages,
}

impl Context {
    pub fn new(card: &Card, abilities: Abilities) -> Result<Arc<Self>> {
        let instance = instance().map_err(Error::Device)?;
        // SAFETY: the device is the instance's.
        let (all, memory) = unsafe {
            let all = instance.raw.get_physical_device_queue_family_properties(card.raw);
            (all, instance.raw.get_physical_device_memory_properties(card.raw))
        };
        let find = |with: vk::QueueFlags, without: vk::QueueFlags| {
            all.iter().position(|family| family.queue_flags.contains(with) && !family.queue_flags.intersects(without))
        };
        // An engine that does not draw leaves the desktop its own.
        let computes = find(vk::QueueFlags::COMPUTE, vk::QueueFlags::GRAPHICS)
            .or(find(vk::QueueFlags::COMPUTE, vk::QueueFlags::empty()));
        let computes = computes.ok_or_else(|| Error::Device(format!("{} has no queue for kernels", card.name)))?;
        let others = vk::QueueFlags::COMPUTE
            | vk::QueueFlags::GRAPHICS
            | vk::QueueFlags::VIDEO_DECODE_KHR
            | vk::QueueFlags::VIDEO_ENCODE_KHR;
        let families: Vec<_> = std::iter::once(computes)
            .chain(find(vk::QueueFlags::TRANSFER, others))
            .map(|family| family as u32)
            .collect();
        let queue = |&family| vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[0.5]);
        let queues: Vec<_> = families.iter().map(queue).collect();

        let has_matrices = abilities.byte_matrices.or(abilities.half_matrices).is_some();
        let mut extensions = vec![ext::external_memory_host::NAME.as_ptr()];
        extensions.extend(has_matrices.then_some(khr::cooperative_matrix::NAME.as_ptr()));
        let basic = vk::PhysicalDeviceFeatures::default().shader_int64(true).shader_int16(true);
        let mut first = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(true);
        let mut second = vk::PhysicalDeviceVulkan12Features::default()
            .storage_buffer8_bit_access(true)
            .shader_int8(true)
            .shader_float16(has_matrices)
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .host_query_reset(true)
            .vulkan_memory_model(true)
            .vulkan_memory_model_device_scope(true);
        let mut third = vk::PhysicalDeviceVulkan13Features::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true)
            .shader_integer_dot_product(true)
            .maintenance4(true);
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut description = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&basic)
            .push_next(&mut first)
            .push_next(&mut second)
            .push_next(&mut third);
        if has_matrices {
            description = description.push_next(&mut matrices);
        }
        // SAFETY: the card was checked for what Vulkan 1.3 does not promise of these.
        let raw =
            unsafe { instance.raw.create_device(card.raw, &description, None) }.map_err(failed("vkCreateDevice"))?;
        let engine = |&family| Engine {
            family,
            // SAFETY: a queue of each family was asked for.
            queue: unsafe { raw.get_device_queue(family, 0) }.into(),
            idle: Mutex::default(),
        };
        let sizes = card.properties::<vk::PhysicalDeviceVulkan13Properties>(instance);
        let mut context = Self {
            host_memory: ext::external_memory_host::Device::new(&instance.raw, &raw),
            memory,
            heap: card.heap,
            engines: families.iter().map(engine).collect(),
            layout: vk::PipelineLayout::null(),
            sets_subgroup: sizes.min_subgroup_size < sizes.max_subgroup_size,
            spins: card.kind != crate::Kind::Software,
            nanoseconds_in_tick: card.limits(instance).timestamp_period.into(),
            buffers: memory::Directory::default(),
            argument_pages: memory::Pages::default(),
            abilities,
            raw,
        };
        let range = vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE);
        let ranges = [range.size(context.abilities.push_bytes as u32)];
        let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&ranges);
        // SAFETY: the device is live.
        context.layout =
            unsafe { context.raw.create_pipeline_layout(&layout, None) }.map_err(failed("vkCreatePipelineLayout"))?;
        Ok(context.into())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.argument_pages.destroy(&self.raw);
        // SAFETY: all else that was made of the device keeps the context, and so is gone.
        unsafe {
            for engine in &self.engines {
                lock(&engine.idle).iter().for_each(|&(pool, _)| self.raw.destroy_command_pool(pool, None));
            }
            self.raw.destroy_pipeline_layout(self.layout, None);
            self.raw.destroy_device(None);
        }
    }
}
