//! Memory. Each allocation has one buffer, which kernels reach by its address.

use super::{Context, failed, lock};
use ash::vk;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use strata_gpu::{Address, Allocation, Handle};
use strata_ops::{Error, Result};

/// Where a buffer's bytes are.
#[derive(Clone, Copy)]
pub enum Place {
    Vram,
    /// RAM that the CPU reads at full speed.
    Host,
    /// What the host writes and kernels read: VRAM, if the host can reach some.
    Between,
    /// The caller's own pages.
    Imported(*mut u8),
}

#[derive(Clone, Copy, Default)]
struct Raw {
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    address: u64,
    bytes: usize,
    /// The host's pointer, or 0.
    host: usize,
}

impl Raw {
    fn new(context: &Context, bytes: usize, place: Place) -> Result<Self> {
        let mut raw = Self { bytes, ..Self::default() };
        raw.fill(context, place).inspect_err(|_| raw.destroy(&context.raw)).map(|()| raw)
    }

    fn fill(&mut self, context: &Context, place: Place) -> Result<()> {
        use vk::{BufferUsageFlags as Usage, MemoryPropertyFlags as Flags};
        const OF_HOST: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;
        let (device, families) = (&context.raw, context.engines.iter().map(|engine| engine.family).collect::<Vec<_>>());
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(OF_HOST);
        let mut description = vk::BufferCreateInfo::default()
            .size(self.bytes as u64)
            .usage(Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS | Usage::TRANSFER_SRC | Usage::TRANSFER_DST)
            .sharing_mode(if families.len() > 1 { vk::SharingMode::CONCURRENT } else { vk::SharingMode::EXCLUSIVE })
            .queue_family_indices(&families);
        let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
        let mut import = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(OF_HOST);
        let (mut allocation, mut allowed) = (vk::MemoryAllocateInfo::default().push_next(&mut flags), u32::MAX);
        if let Place::Imported(start) = place {
            let mut properties = vk::MemoryHostPointerPropertiesEXT::default();
            let ask = context.host_memory.fp().get_memory_host_pointer_properties_ext;
            // SAFETY: the pointer is to whole pages that are mapped.
            let asked = unsafe { ask(device.handle(), OF_HOST, start.cast(), &mut properties) };
            asked
                .result()
                .map_err(|code| Error::OutOfMemory(format!("vkGetMemoryHostPointerPropertiesEXT: {code:?}")))?;
            (allowed, import.p_host_pointer) = (properties.memory_type_bits, start.cast());
            (description, allocation) = (description.push_next(&mut external), allocation.push_next(&mut import));
        }
        // SAFETY: the descriptions are complete, and each handle is used only once it is made.
        unsafe {
            self.buffer = device.create_buffer(&description, None).map_err(failed("vkCreateBuffer"))?;
            let needs = device.get_buffer_memory_requirements(self.buffer);
            let visible = Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
            let choices: &[_] = match place {
                Place::Vram => &[Flags::DEVICE_LOCAL],
                Place::Host | Place::Imported(_) => &[visible | Flags::HOST_CACHED, visible],
                Place::Between => &[visible | Flags::DEVICE_LOCAL, visible],
            };
            // A type with fewer properties comes before one with more.
            let first_with = |&flags: &Flags| {
                context.memory.memory_types_as_slice().iter().zip(0..).find(|&(own, index)| {
                    let in_heap = !matches!(place, Place::Vram) || own.heap_index as usize == context.heap;
                    (needs.memory_type_bits & allowed) >> index & 1 == 1
                        && own.property_flags.contains(flags)
                        && in_heap
                })
            };
            let size = if matches!(place, Place::Imported(_)) { self.bytes as u64 } else { needs.size };
            let mut memory = Err(Error::OutOfMemory("the driver has no such memory".into()));
            for (_, index) in choices.iter().filter_map(first_with) {
                let tried = || device.allocate_memory(&allocation.allocation_size(size).memory_type_index(index), None);
                memory = memory
                    .or_else(|_| tried().map_err(|code| Error::OutOfMemory(format!("vkAllocateMemory: {code:?}"))));
            }
            self.memory = memory?;
            device.bind_buffer_memory(self.buffer, self.memory, 0).map_err(failed("vkBindBufferMemory"))?;
            self.address =
                device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(self.buffer));
            self.host = match place {
                Place::Vram => 0,
                Place::Imported(start) => start as usize,
                _ => device
                    .map_memory(self.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty())
                    .map_err(failed("vkMapMemory"))? as usize,
            };
        }
        Ok(())
    }

    fn destroy(&self, device: &ash::Device) {
        // SAFETY: no work uses it any more, and null handles are ignored.
        unsafe {
            device.destroy_buffer(self.buffer, None);
            device.free_memory(self.memory, None);
        }
    }
}

/// The buffers by their addresses, and by the host's pointers.
#[derive(Default)]
pub struct Directory(Mutex<[BTreeMap<u64, Raw>; 2]>);

impl Directory {
    fn find(&self, map: usize, start: u64, bytes: usize) -> Option<(Raw, u64)> {
        let (first, raw) = lock(&self.0)[map].range(..=start).next_back().map(|(&first, &raw)| (first, raw))?;
        ((start - first) as usize + bytes <= raw.bytes).then_some((raw, start - first))
    }

    fn holder(&self, start: Address, bytes: usize) -> Result<(Raw, u64)> {
        let stray = || Error::Device(format!("{bytes} bytes at {:#x} lie in no one allocation", start.0));
        self.find(0, start.0, bytes).ok_or_else(stray)
    }

    /// The buffer that holds a range, and its offset there.
    pub fn buffer(&self, start: Address, bytes: usize) -> Result<(vk::Buffer, u64)> {
        self.holder(start, bytes).map(|(raw, offset)| (raw.buffer, offset))
    }

    /// The host's pointer to a range of pinned RAM.
    pub fn pointer(&self, start: Address, bytes: usize) -> Result<usize> {
        self.holder(start, bytes).map(|(raw, offset)| raw.host + offset as usize)
    }

    /// The address of some bytes, if they are pinned.
    pub fn pinned(&self, bytes: &[u8]) -> Option<Address> {
        self.find(1, bytes.as_ptr() as u64, bytes.len()).map(|(raw, offset)| Address(raw.address + offset))
    }
}

pub struct Buffer {
    raw: Raw,
    context: Arc<Context>,
}

impl Buffer {
    /// # Safety
    /// Imported pages must stay mapped for as long as it lives.
    pub unsafe fn with_place(context: &Arc<Context>, bytes: usize, place: Place) -> Result<Self> {
        let raw = Raw::new(context, bytes, place)?;
        let [by_address, by_pointer] = &mut *lock(&context.buffers.0);
        by_address.insert(raw.address, raw);
        by_pointer.extend((raw.host != 0).then_some((raw.host as u64, raw)));
        Ok(Self { raw, context: context.clone() })
    }

    pub fn vram(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: nothing is imported.
        unsafe { Self::with_place(context, bytes, Place::Vram) }
    }

    pub fn host(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        // SAFETY: nothing is imported.
        unsafe { Self::with_place(context, bytes, Place::Host) }
    }

    pub fn address(&self) -> Address {
        Address(self.raw.address)
    }

    /// Null in VRAM.
    pub fn pointer(&self) -> *mut u8 {
        self.raw.host as *mut u8
    }
}

impl From<Buffer> for Allocation {
    fn from(buffer: Buffer) -> Self {
        Self { address: buffer.address(), handle: Handle::new(buffer) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let [by_address, by_pointer] = &mut *lock(&self.context.buffers.0);
        by_address.remove(&self.raw.address);
        by_pointer.remove(&(self.raw.host as u64));
        self.raw.destroy(&self.context.raw);
    }
}

/// Room for the arguments that push constants cannot hold: an address, and the host's pointer.
pub type Page = (Address, usize);

/// Pages for command buffers to borrow. They come in slabs, since a driver may allow only 4,096 allocations.
#[derive(Default)]
pub struct Pages(Mutex<(Vec<Raw>, Vec<Page>)>);

impl Pages {
    pub const BYTES: usize = 4 << 10;
    const SLAB_BYTES: usize = 1 << 20;

    pub fn take(&self, context: &Context) -> Result<Page> {
        let (slabs, free) = &mut *lock(&self.0);
        if free.is_empty() {
            let slab = Raw::new(context, Self::SLAB_BYTES, Place::Between)?;
            free.extend((0..slab.bytes).step_by(Self::BYTES).map(|at| (Address(slab.address) + at, slab.host + at)));
            slabs.push(slab);
        }
        Ok(free.pop().expect("a slab has pages"))
    }

    pub fn give_back(&self, pages: &[Page]) {
        lock(&self.0).1.extend(pages);
    }

    pub fn destroy(&self, device: &ash::Device) {
        lock(&self.0).0.iter().for_each(|slab| slab.destroy(device));
    }
}
