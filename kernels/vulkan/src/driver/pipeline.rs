//! A kernel, as the driver has built it.

use super::{Context, failed};
use ash::vk;
use std::sync::Arc;
use strata_ops::Result;

pub struct Pipeline {
    pub(super) raw: vk::Pipeline,
    context: Arc<Context>,
}

impl Pipeline {
    /// Its subgroups are full, and of the size that it was compiled for.
    pub fn new(context: &Arc<Context>, spirv: &[u32]) -> Result<Self> {
        let device = &context.raw;
        // SAFETY: the code is what the compiler made.
        let module = unsafe { device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(spirv), None) };
        let module = module.map_err(failed("vkCreateShaderModule"))?;
        let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(context.abilities.subgroup as u32);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(c"main");
        if context.sets_subgroup {
            stage = stage.push_next(&mut size);
        }
        let description = vk::ComputePipelineCreateInfo::default().stage(stage).layout(context.layout);
        // SAFETY: the module is live, and a pipeline does not need it afterwards.
        let made = unsafe {
            let made = device.create_compute_pipelines(vk::PipelineCache::null(), &[description], None);
            device.destroy_shader_module(module, None);
            made
        };
        let raw = made.map_err(|(_, code)| failed("vkCreateComputePipelines")(code))?[0];
        Ok(Self { raw, context: context.clone() })
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: the device keeps a pipeline for as long as any work may use it.
        unsafe { self.context.raw.destroy_pipeline(self.raw, None) };
    }
}
