//! Which GPUs there are, and what each can do.

use crate::driver::{Instance, instance};
use ash::{ext, khr, vk};
use std::ffi::CStr;
use strata_gpu::Gpu;

/// The narrowest and the widest subgroup that the kernels take.
const SUBGROUPS: [u32; 2] = [8, 64];

/// The most threads in a block.
const MOST_THREADS: u32 = 512;

/// What a GPU is, from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A card with VRAM of its own.
    Discrete,
    /// One whose VRAM is a part of RAM.
    Integrated,
    /// A driver that runs on the CPU.
    Software,
}

/// How the kernels multiply. Each form also has what those before it have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Form {
    /// In f32 alone.
    Plain,
    /// With integer dot products.
    Dots,
    /// With cooperative matrices, in prompts and in attention.
    Matrices,
}

/// M, N and K of a cooperative matrix product.
pub type Shape = [usize; 3];

/// What the kernels are built for.
#[derive(Clone, Debug)]
pub struct Abilities {
    pub subgroup: usize,
    pub shared_bytes: usize,
    pub push_bytes: usize,
    pub most_blocks: [usize; 2],
    /// Whether loops are unrolled, which takes a software driver many seconds for a kernel.
    pub unrolls: bool,
    pub dots: bool,
    /// Of int8 with sums in i32, and of f16 with sums in f32.
    pub byte_matrices: Option<Shape>,
    pub half_matrices: Option<Shape>,
    pub keeps_nans: bool,
    pub keeps_subnormals: bool,
}

impl Abilities {
    fn form(&self) -> Form {
        match self.byte_matrices.or(self.half_matrices) {
            Some(_) => Form::Matrices,
            None if self.dots => Form::Dots,
            None => Form::Plain,
        }
    }
}

/// A GPU that a Vulkan driver lists.
#[derive(Clone, Debug)]
pub struct Card {
    /// Its name.
    pub name: String,
    /// Its driver's name and version.
    pub driver: String,
    /// What it is.
    pub kind: Kind,
    /// Whether NVIDIA made it.
    pub is_nvidia: bool,
    /// Its VRAM.
    pub total_bytes: usize,
    pub(crate) raw: vk::PhysicalDevice,
    /// The heap that is its VRAM.
    pub(crate) heap: usize,
    extensions: Vec<String>,
    version: u32,
}

/// The GPUs in the order in which `vulkan:N` counts them, which is the best kind first, or why none can be listed.
pub fn cards() -> Result<Vec<Card>, String> {
    let instance = instance()?;
    // SAFETY: the instance is live.
    let all = unsafe { instance.raw.enumerate_physical_devices() };
    let all = all.map_err(|error| format!("the Vulkan drivers find no GPU: {error}"))?;
    let mut cards: Vec<_> = all.into_iter().map(|raw| Card::new(instance, raw)).collect();
    cards.sort_by_key(|card| card.kind);
    Ok(cards)
}

fn text(name: Result<&CStr, impl Sized>) -> String {
    name.map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}

impl Card {
    fn new(instance: &Instance, raw: vk::PhysicalDevice) -> Self {
        let mut driver = vk::PhysicalDeviceDriverProperties::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut driver);
        // SAFETY: the device is the instance's.
        let (memory, extensions) = unsafe {
            instance.raw.get_physical_device_properties2(raw, &mut all);
            let extensions = instance.raw.enumerate_device_extension_properties(raw).unwrap_or_default();
            (instance.raw.get_physical_device_memory_properties(raw), extensions)
        };
        let (own, heaps) = (all.properties, memory.memory_heaps_as_slice());
        let rank = |&heap: &usize| (heaps[heap].flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL), heaps[heap].size);
        let heap = (0..heaps.len()).max_by_key(rank).expect("a device has a heap");
        let info = text(driver.driver_info_as_c_str());
        Self {
            name: text(own.device_name_as_c_str()),
            driver: format!("{} {info}", text(driver.driver_name_as_c_str())),
            kind: match own.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU | vk::PhysicalDeviceType::VIRTUAL_GPU => Kind::Discrete,
                vk::PhysicalDeviceType::INTEGRATED_GPU => Kind::Integrated,
                _ => Kind::Software,
            },
            is_nvidia: own.vendor_id == 0x10de,
            total_bytes: heaps[heap].size as usize,
            raw,
            heap,
            extensions: extensions.iter().map(|extension| text(extension.extension_name_as_c_str())).collect(),
            version: own.api_version,
        }
    }

    pub(crate) fn has(&self, extension: &CStr) -> bool {
        self.extensions.iter().any(|own| own.as_bytes() == extension.to_bytes())
    }

    /// One struct of its properties.
    pub(crate) fn properties<T: Default + vk::ExtendsPhysicalDeviceProperties2>(&self, instance: &Instance) -> T {
        let mut own = T::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut own);
        // SAFETY: the device is the instance's.
        unsafe { instance.raw.get_physical_device_properties2(self.raw, &mut all) };
        own
    }

    fn features<T: Default + vk::ExtendsPhysicalDeviceFeatures2>(
        &self,
        instance: &Instance,
    ) -> (T, vk::PhysicalDeviceFeatures) {
        let mut own = T::default();
        let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut own);
        // SAFETY: the device is the instance's.
        unsafe { instance.raw.get_physical_device_features2(self.raw, &mut all) };
        let basic = all.features;
        (own, basic)
    }

    pub(crate) fn limits(&self, instance: &Instance) -> vk::PhysicalDeviceLimits {
        // SAFETY: the device is the instance's.
        unsafe { instance.raw.get_physical_device_properties(self.raw) }.limits
    }

    /// Refuses a card that lacks what every form needs.
    fn check(&self, instance: &Instance) -> Result<(), String> {
        let name = &self.name;
        if self.version < vk::API_VERSION_1_3 {
            let (major, minor) = (vk::api_version_major(self.version), vk::api_version_minor(self.version));
            return Err(format!("the driver of {name} has Vulkan {major}.{minor}, and 1.3 is needed; update it"));
        }
        let (first, basic) = self.features::<vk::PhysicalDeviceVulkan11Features>(instance);
        let (second, _) = self.features::<vk::PhysicalDeviceVulkan12Features>(instance);
        let operations =
            self.properties::<vk::PhysicalDeviceVulkan11Properties>(instance).subgroup_supported_operations;
        let needs = [
            (basic.shader_int64 != 0, "64-bit integers"),
            (basic.shader_int16 & first.storage_buffer16_bit_access != 0, "16-bit integers"),
            (second.shader_int8 & second.storage_buffer8_bit_access != 0, "8-bit integers"),
            (
                operations.contains(vk::SubgroupFeatureFlags::SHUFFLE | vk::SubgroupFeatureFlags::ARITHMETIC),
                "subgroup arithmetic",
            ),
            (self.limits(instance).max_compute_work_group_size[0] >= MOST_THREADS, "blocks of 512 threads"),
            (self.limits(instance).max_compute_shared_memory_size >= 32 << 10, "32 KB of shared memory"),
            (self.has(ext::external_memory_host::NAME), "VK_EXT_external_memory_host"),
        ];
        match needs.into_iter().find(|&(has, _)| !has) {
            Some((_, what)) => Err(format!("the Vulkan driver of {name} lacks {what}")),
            None => Ok(()),
        }
    }

    /// The largest shape of cooperative matrices that the kernels' tiles can be cut into.
    fn matrices(
        &self,
        instance: &Instance,
        operands: vk::ComponentTypeKHR,
        sums: vk::ComponentTypeKHR,
    ) -> Option<Shape> {
        let functions = khr::cooperative_matrix::Instance::new(&instance.entry, &instance.raw);
        // SAFETY: the device is the instance's, and has the extension.
        let all = unsafe { functions.get_physical_device_cooperative_matrix_properties(self.raw) }.ok()?;
        let fitting = all.iter().filter(|it| {
            ([it.a_type, it.b_type], [it.c_type, it.result_type]) == ([operands; 2], [sums; 2])
                && (it.scope, it.saturating_accumulation) == (vk::ScopeKHR::SUBGROUP, vk::FALSE)
                && [it.m_size, it.n_size].iter().all(|size| [8, 16].contains(size))
                && [8, 16, 32].contains(&it.k_size)
        });
        let shapes = fitting.map(|it| [it.m_size, it.n_size, it.k_size].map(|size| size as usize));
        shapes.filter(|&[.., k]| k <= 16 || operands == vk::ComponentTypeKHR::SINT8).max()
    }

    /// What its kernels are built for: the best form that it has, unless another is asked for.
    pub(crate) fn abilities(&self, instance: &Instance, form: Option<Form>) -> Result<Abilities, String> {
        self.check(instance)?;
        let (name, limits) = (&self.name, self.limits(instance));
        let older = self.properties::<vk::PhysicalDeviceVulkan12Properties>(instance);
        let newer = self.properties::<vk::PhysicalDeviceVulkan13Properties>(instance);
        // Where there is a choice, 16 leaves a thread on an Intel card twice the registers, and 32 suits the others.
        let wanted = if newer.min_subgroup_size <= 16 { 16 } else { 32 };
        let subgroup = wanted.clamp(newer.min_subgroup_size, newer.max_subgroup_size);
        let can_choose = newer.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && newer.max_compute_workgroup_subgroups.saturating_mul(subgroup) >= MOST_THREADS;
        if newer.min_subgroup_size < newer.max_subgroup_size && !can_choose {
            return Err(format!("the Vulkan driver of {name} does not let a kernel choose its subgroups' size"));
        }
        if !(SUBGROUPS[0]..=SUBGROUPS[1]).contains(&subgroup) {
            return Err(format!(
                "{name} has subgroups of {subgroup} threads, and the kernels take {} to {}",
                SUBGROUPS[0], SUBGROUPS[1]
            ));
        }
        let has_matrices = self.has(khr::cooperative_matrix::NAME)
            && self.features::<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>(instance).0.cooperative_matrix != 0
            && self.features::<vk::PhysicalDeviceVulkan12Features>(instance).0.shader_float16 != 0;
        let matrices = |operands, sums| has_matrices.then(|| self.matrices(instance, operands, sums)).flatten();
        let byte_matrices = matrices(vk::ComponentTypeKHR::SINT8, vk::ComponentTypeKHR::SINT32);
        let half_matrices = matrices(vk::ComponentTypeKHR::FLOAT16, vk::ComponentTypeKHR::FLOAT32);
        let has_matrices = byte_matrices.or(half_matrices).is_some();
        // As llama.cpp found, AMD's own drivers list matrices before RDNA 3 too, which has no units for them, and Intel's
        // are slow before Xe2. Those generations brought dot products of mixed signs, and wider subgroups.
        let matrices_are_slow = match older.driver_id {
            vk::DriverId::AMD_PROPRIETARY | vk::DriverId::AMD_OPEN_SOURCE => {
                newer.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == 0
            }
            vk::DriverId::INTEL_PROPRIETARY_WINDOWS | vk::DriverId::INTEL_OPEN_SOURCE_MESA => {
                newer.min_subgroup_size < 16
            }
            _ => false,
        };
        // Every driver takes the instruction for dot products. Where it is not accelerated, f32 is the faster.
        let form = match form {
            Some(Form::Matrices) if !has_matrices => {
                return Err(format!("{name} has no cooperative matrices that the kernels can use"));
            }
            Some(form) => form,
            None if newer.integer_dot_product4x8_bit_packed_signed_accelerated == 0 => Form::Plain,
            None if has_matrices && !matrices_are_slow => Form::Matrices,
            None => Form::Dots,
        };
        Ok(Abilities {
            subgroup: subgroup as usize,
            shared_bytes: limits.max_compute_shared_memory_size as usize,
            push_bytes: limits.max_push_constants_size.min(256) as usize,
            most_blocks: [0, 1].map(|axis| limits.max_compute_work_group_count[axis] as usize),
            unrolls: self.kind != Kind::Software,
            dots: form >= Form::Dots,
            byte_matrices: byte_matrices.filter(|_| form == Form::Matrices),
            half_matrices: half_matrices.filter(|_| form == Form::Matrices),
            keeps_nans: older.shader_signed_zero_inf_nan_preserve_float32 != 0,
            keeps_subnormals: older.shader_denorm_preserve_float32 != 0
                && older.denorm_behavior_independence != vk::ShaderFloatControlsIndependence::NONE,
        })
    }

    /// The best form of the kernels that it has, or why it has none.
    pub fn form(&self) -> Result<Form, String> {
        Ok(self.abilities(instance()?, None)?.form())
    }

    /// The VRAM that this process may still take.
    pub(crate) fn free_bytes(&self, instance: &Instance) -> usize {
        if !self.has(ext::memory_budget::NAME) {
            return self.total_bytes;
        }
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
        // SAFETY: the device is the instance's, and has the extension.
        unsafe { instance.raw.get_physical_device_memory_properties2(self.raw, &mut all) };
        budget.heap_budget[self.heap].saturating_sub(budget.heap_usage[self.heap]) as usize
    }

    /// Only NVIDIA and AMD tell. Others count as a small card.
    fn cores(&self, instance: &Instance) -> usize {
        if self.has(ash::nv::shader_sm_builtins::NAME) {
            self.properties::<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>(instance).shader_sm_count as usize
        } else if self.has(ash::amd::shader_core_properties2::NAME) {
            self.properties::<vk::PhysicalDeviceShaderCoreProperties2AMD>(instance).active_compute_unit_count as usize
        } else if self.kind == Kind::Discrete {
            16
        } else {
            4
        }
    }

    pub(crate) fn gpu(&self, instance: &Instance, abilities: &Abilities) -> Gpu {
        let form = abilities.form();
        let largest = [
            self.properties::<vk::PhysicalDeviceVulkan11Properties>(instance).max_memory_allocation_size,
            self.properties::<vk::PhysicalDeviceVulkan13Properties>(instance).max_buffer_size,
        ];
        let assumed = Gpu::assumed(self.total_bytes);
        Gpu {
            name: self.name.clone(),
            toolchain: format!(
                "Vulkan, {}, subgroups of {}, kernels in the form `{form}`",
                self.driver, abilities.subgroup
            ),
            // Vulkan does not tell. A core of a gaming card has about this much.
            bandwidth: 10e9 * self.cores(instance) as f64,
            free_bytes: self.free_bytes(instance),
            context_bytes: 96 << 20,
            cores: self.cores(instance),
            core_rate: assumed.core_rate / if abilities.half_matrices.is_some() { 4.0 } else { 16.0 },
            shared_bytes: abilities.shared_bytes,
            largest_allocation: largest[0].min(largest[1]).min(isize::MAX as u64) as usize,
            integrated: self.kind != Kind::Discrete,
            defers_launches: true,
            may_wait: false,
            ..assumed
        }
    }
}
