//! A command buffer, whose commands run one after another.

use super::memory::{Page, Pages};
use super::{Context, Pipeline, failed, lock};
use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};
use std::sync::Arc;
use strata_gpu::Address;
use strata_ops::{Error, Result};

/// The timestamps in a pool of queries.
const QUERIES: usize = 512;

/// One dispatch.
///
/// Its push constants are the place of its first block, in 8 bytes, and then its arguments. If those do not fit, their
/// address takes their place.
pub struct Dispatch<'a> {
    pub pipeline: &'a Arc<Pipeline>,
    pub arguments: &'a [u8],
    pub grid: [usize; 3],
    /// Whether it may run beside the command before it.
    pub beside: bool,
    /// Whether it tells the host that all earlier writes are there. What follows does not depend on it.
    pub reports: bool,
}

impl Dispatch<'_> {
    /// Where the arguments start among the push constants.
    pub const HEADER_BYTES: usize = 8;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Last {
    Kernel,
    Report,
    /// A copy, or anything in an earlier buffer.
    Other,
}

pub struct Commands {
    pub(super) raw: vk::CommandBuffer,
    pool: vk::CommandPool,
    engine: usize,
    last: Last,
    pub count: usize,
    pipelines: Vec<Arc<Pipeline>>,
    pages: Vec<Page>,
    /// Of the last page.
    used_bytes: usize,
    queries: Vec<vk::QueryPool>,
    /// The host's pointer to the place of each timestamp.
    stamps: Vec<usize>,
    context: Arc<Context>,
}

impl Commands {
    pub fn new(context: &Arc<Context>, engine: usize) -> Result<Self> {
        let (device, own) = (&context.raw, &context.engines[engine]);
        let idle = lock(&own.idle).pop();
        // SAFETY: the pool is this buffer's alone, and no work uses it.
        let (pool, raw) = unsafe {
            match idle {
                Some(both) => device.reset_command_pool(both.0, vk::CommandPoolResetFlags::empty()).map(|()| both),
                None => device
                    .create_command_pool(&vk::CommandPoolCreateInfo::default().queue_family_index(own.family), None)
                    .and_then(|pool| {
                        let one = vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
                        let made = device
                            .allocate_command_buffers(&one)
                            .inspect_err(|_| device.destroy_command_pool(pool, None));
                        made.map(|buffers| (pool, buffers[0]))
                    }),
            }
        }
        .map_err(failed("vkAllocateCommandBuffers"))?;
        let commands = Self {
            raw,
            pool,
            engine,
            last: Last::Other,
            count: 0,
            pipelines: Vec::new(),
            pages: Vec::new(),
            used_bytes: Pages::BYTES,
            queries: Vec::new(),
            stamps: Vec::new(),
            context: context.clone(),
        };
        // SAFETY: the buffer is new, or was reset.
        let begun = unsafe { device.begin_command_buffer(raw, &vk::CommandBufferBeginInfo::default()) };
        begun.map_err(failed("vkBeginCommandBuffer")).map(|()| commands)
    }

    fn barrier(&self, (from, written): (Stage, Access), (to, used): (Stage, Access)) {
        let all = [vk::MemoryBarrier::default().src_access_mask(written).dst_access_mask(used)];
        // SAFETY: the buffer is being recorded, as in every method but `read_stamps`.
        unsafe {
            self.context.raw.cmd_pipeline_barrier(self.raw, from, to, vk::DependencyFlags::empty(), &all, &[], &[])
        };
    }

    /// Makes the next command wait for all earlier ones.
    fn wait(&mut self, next: Last) {
        let (kernels, shared) =
            ((Stage::COMPUTE_SHADER, Access::SHADER_WRITE), Access::SHADER_READ | Access::SHADER_WRITE);
        match (self.last, next) {
            (Last::Report, Last::Kernel) => {}
            (Last::Kernel, Last::Kernel) => self.barrier(kernels, (Stage::COMPUTE_SHADER, shared)),
            (Last::Kernel, Last::Report) => {
                self.barrier(kernels, (Stage::COMPUTE_SHADER | Stage::HOST, shared | Access::HOST_READ))
            }
            _ => self.barrier(
                (Stage::ALL_COMMANDS, Access::MEMORY_WRITE),
                (Stage::ALL_COMMANDS, Access::MEMORY_READ | Access::MEMORY_WRITE),
            ),
        }
        (self.last, self.count) = (next, self.count + 1);
    }

    /// Both numbers are multiples of 4.
    pub fn clear(&mut self, to: Address, bytes: usize) -> Result<()> {
        let (buffer, offset) = self.context.buffers.buffer(to, bytes)?;
        self.wait(Last::Other);
        // SAFETY: the range is within the buffer.
        unsafe { self.context.raw.cmd_fill_buffer(self.raw, buffer, offset, bytes as u64, 0) };
        Ok(())
    }

    pub fn copy(&mut self, to: Address, from: Address, bytes: usize) -> Result<()> {
        let ((to, dst_offset), (from, src_offset)) =
            (self.context.buffers.buffer(to, bytes)?, self.context.buffers.buffer(from, bytes)?);
        self.wait(Last::Other);
        // SAFETY: the ranges are within the buffers.
        unsafe {
            self.context.raw.cmd_copy_buffer(
                self.raw,
                from,
                to,
                &[vk::BufferCopy { src_offset, dst_offset, size: bytes as u64 }],
            )
        };
        Ok(())
    }

    /// Keeps arguments in memory, and gives their address.
    fn keep(&mut self, arguments: &[u8]) -> Result<Address> {
        if arguments.len() > Pages::BYTES {
            return Err(Error::Refused(format!(
                "a kernel's arguments have {} bytes, and {} fit",
                arguments.len(),
                Pages::BYTES
            )));
        }
        if self.used_bytes + arguments.len() > Pages::BYTES {
            self.pages.push(self.context.argument_pages.take(&self.context)?);
            self.used_bytes = 0;
        }
        let ((address, pointer), at) = (self.pages[self.pages.len() - 1], self.used_bytes);
        // SAFETY: the page is this buffer's, and has the room.
        unsafe { ((pointer + at) as *mut u8).copy_from_nonoverlapping(arguments.as_ptr(), arguments.len()) };
        self.used_bytes += arguments.len().next_multiple_of(16);
        Ok(address + at)
    }

    pub fn dispatch(&mut self, Dispatch { pipeline, arguments, grid, beside, reports }: Dispatch) -> Result<()> {
        let mut pushed = vec![0; Dispatch::HEADER_BYTES];
        match Dispatch::HEADER_BYTES + arguments.len() <= self.context.abilities.push_bytes {
            true => pushed.extend(arguments),
            false => pushed.extend(self.keep(arguments)?.0.to_le_bytes()),
        }
        if !beside {
            self.wait(if reports { Last::Report } else { Last::Kernel });
        }
        self.pipelines.push(pipeline.clone());
        let (device, most) = (&self.context.raw, self.context.abilities.most_blocks);
        // SAFETY: the pipeline has the context's layout, and no dispatch has more blocks than the card allows.
        unsafe {
            device.cmd_bind_pipeline(self.raw, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            for (x, y) in (0..grid[0]).step_by(most[0]).flat_map(|x| (0..grid[1]).step_by(most[1]).map(move |y| (x, y)))
            {
                pushed[..Dispatch::HEADER_BYTES]
                    .copy_from_slice([x, y].map(|first| (first as u32).to_le_bytes()).as_flattened());
                device.cmd_push_constants(self.raw, self.context.layout, vk::ShaderStageFlags::COMPUTE, 0, &pushed);
                device.cmd_dispatch(
                    self.raw,
                    most[0].min(grid[0] - x) as u32,
                    most[1].min(grid[1] - y) as u32,
                    grid[2] as u32,
                );
            }
        }
        Ok(())
    }

    /// Notes the time at which all earlier commands have ended. It reaches pinned RAM with `read_stamps`.
    pub fn stamp(&mut self, time: Address) -> Result<()> {
        let (pointer, index) = (self.context.buffers.pointer(time, size_of::<u64>())?, self.stamps.len());
        // SAFETY: a query is reset before each use.
        unsafe {
            if index.is_multiple_of(QUERIES) {
                let pool =
                    vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(QUERIES as u32);
                self.queries
                    .push(self.context.raw.create_query_pool(&pool, None).map_err(failed("vkCreateQueryPool"))?);
                self.context.raw.reset_query_pool(self.queries[index / QUERIES], 0, QUERIES as u32);
            }
            self.context.raw.cmd_write_timestamp(
                self.raw,
                Stage::BOTTOM_OF_PIPE,
                self.queries[index / QUERIES],
                (index % QUERIES) as u32,
            );
        }
        self.stamps.push(pointer);
        Ok(())
    }

    /// After it has run.
    pub fn read_stamps(&self) -> Result<()> {
        for (&pool, pointers) in self.queries.iter().zip(self.stamps.chunks(QUERIES)) {
            let mut ticks = vec![0u64; pointers.len()];
            // SAFETY: the queries were written, and a launch's memory outlives its work.
            unsafe {
                let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
                self.context
                    .raw
                    .get_query_pool_results(pool, 0, &mut ticks, flags)
                    .map_err(failed("vkGetQueryPoolResults"))?;
                self.context.raw.reset_query_pool(pool, 0, QUERIES as u32);
                for (&pointer, ticks) in pointers.iter().zip(ticks) {
                    let in_2_20ths = (self.context.nanoseconds_in_tick * f64::from(1 << 20)) as u128;
                    (pointer as *mut u64).write(((u128::from(ticks) * in_2_20ths) >> 20) as u64);
                }
            }
        }
        Ok(())
    }

    /// Ends it, with all that it wrote there for the host.
    pub fn end(self) -> Result<Arc<Self>> {
        self.barrier((Stage::ALL_COMMANDS, Access::MEMORY_WRITE), (Stage::HOST, Access::HOST_READ));
        // SAFETY: it is being recorded.
        unsafe { self.context.raw.end_command_buffer(self.raw) }.map_err(failed("vkEndCommandBuffer"))?;
        Ok(self.into())
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        // SAFETY: a queue keeps the commands for as long as they run.
        self.queries.iter().for_each(|&pool| unsafe { self.context.raw.destroy_query_pool(pool, None) });
        self.context.argument_pages.give_back(&self.pages);
        lock(&self.context.engines[self.engine].idle).push((self.pool, self.raw));
    }
}
