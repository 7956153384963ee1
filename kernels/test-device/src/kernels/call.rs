//! What a kernel is given, and the steps that several share.

use crate::machine::{Lateness, Machine};
use crate::memory::View;
use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use strata_gguf::WeightType;
use strata_gpu::Address;
use strata_gpu::kernel::args::{Output, Rows, Segment};
use strata_gpu::kernel::{Constant, Launch, MatrixType};
use strata_gpu::mailbox::{Answer, PATIENCE};
use strata_ops::MAX_DECODE_ROWS;
use strata_ops::exact::{self, GROUP, SPAN};

/// The room for a span's int8 form. Here each group has its scale, and then its codes.
const SPAN_BYTES: usize = 384;

pub struct Call<'a> {
    pub launch: &'a Launch,
    pub memory: &'a View<'a>,
    pub machine: &'a Machine,
    pub waited: Cell<Duration>,
}

/// A constant's value, of the type that a kernel expects.
pub trait Value {
    fn of(constant: &Constant) -> Self;
}

macro_rules! values {
    ($($ty:ty: $variant:ident => $convert:expr),*) => {$(
        impl Value for $ty {
            fn of(constant: &Constant) -> Self {
                let Constant::$variant(value) = constant else { panic!("{constant:?} is no {}", stringify!($variant)) };
                $convert(value.clone())
            }
        }
    )*};
}

values! {
    usize: Int => std::convert::identity,
    bool: Flag => std::convert::identity,
    f32: Float => f32::from_bits,
    WeightType: Weights => |weights: MatrixType| weights.ty,
    &'static str: Name => std::convert::identity,
    Vec<Vec<Constant>>: Parts => std::convert::identity
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    // In lanes, so that the compiler may use vectors.
    let mut sums = [0.0; 16];
    for (a, b) in a.as_chunks::<16>().0.iter().zip(b.as_chunks::<16>().0) {
        (0..16).for_each(|lane| sums[lane] += a[lane] * b[lane]);
    }
    sums.iter().sum()
}

pub fn rms(x: &[f32], weights: Option<Vec<f32>>, eps: f32) -> Vec<f32> {
    let factor = 1.0 / (dot(x, x) / x.len() as f32 + eps).sqrt();
    x.iter().enumerate().map(|(at, x)| x * factor * weights.as_ref().map_or(1.0, |weights| weights[at])).collect()
}

impl Call<'_> {
    pub fn optional<T: Value>(&self, wanted: &str) -> Option<T> {
        self.launch.kernel.constants.iter().find(|&(name, _)| name == wanted).map(|(_, value)| T::of(value))
    }

    pub fn get<T: Value>(&self, name: &str) -> T {
        self.optional(name).unwrap_or_else(|| panic!("{:?} lacks {name}", self.launch.kernel))
    }

    pub fn int(&self, name: &str) -> usize {
        self.get(name)
    }

    /// One of a decode batch's segments.
    pub fn segment(&self, batch: Address, index: usize) -> Segment {
        let words = self.memory.get::<[u32; 7]>(batch + index * Segment::BYTES).map(|word| word as usize);
        let [slot, position, first_row, rows, firm, held, replay] = words;
        Segment { slot, position, first_row, rows, firm, held, replay }
    }

    /// A row's segment, and its position.
    pub fn place(&self, rows: Rows, row: usize) -> (Segment, usize) {
        let owner = || self.memory.get::<u8>(rows.batch + MAX_DECODE_ROWS * Segment::BYTES + row).into();
        let segment = if rows.batch == Address::NULL { rows.chunk } else { self.segment(rows.batch, owner()) };
        (segment, segment.position + row - segment.first_row)
    }

    fn group(spans: Address, row: usize, width: usize, column: usize) -> Address {
        spans + (row * width.div_ceil(SPAN) + column / SPAN) * SPAN_BYTES + column % SPAN / GROUP * (4 + GROUP)
    }

    /// Stores part of a row of a buffer that is `width` wide, in each form that it has.
    pub fn store(&self, out: Output, [row, width, column]: [usize; 3], values: &[f32]) {
        if out.values != Address::NULL {
            self.memory.write(out.values + 4 * (row * width.next_multiple_of(16) + column), values);
        }
        let groups = values.as_chunks().0.iter().filter(|_| out.spans != Address::NULL);
        for (index, values) in groups.enumerate() {
            let (at, mut codes) = (Self::group(out.spans, row, width, column + index * GROUP), [0; GROUP]);
            self.memory.write(at, &[exact::quantize(values, &mut codes)]);
            self.memory.write(at + 4, &codes);
        }
    }

    /// The scale and the codes of each group of a row's int8 form.
    pub fn quantized(&self, input: Output, row: usize, width: usize) -> Vec<(f32, [i8; GROUP])> {
        let groups = (0..width).step_by(GROUP).map(|column| Self::group(input.spans, row, width, column));
        groups.map(|at| (self.memory.get(at), self.memory.get(at + 4))).collect()
    }

    /// Waits for the host to set a flag, after `publish` has asked it to. It says whether the host was in time.
    pub fn await_host(
        &self,
        [answer, resolved]: [Address; 2],
        flag: &AtomicU32,
        ticket: usize,
        publish: impl Fn(),
    ) -> bool {
        if self.memory.get::<u32>(resolved) != 0 {
            publish();
            return false;
        }
        let give_up = || {
            self.memory.write(resolved, &[1u32]);
            self.memory.atomics::<Answer>(answer).gave_up.0.store(ticket as u32, Ordering::Release);
            self.waited.set(PATIENCE);
        };
        let lateness = self.machine.start_wait();
        if lateness == Some(Lateness::Absent) {
            give_up();
            publish();
            return false;
        }
        publish();
        let (start, is_set) = (Instant::now(), || flag.load(Ordering::Acquire) as usize == ticket);
        while !is_set() && start.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
        let in_time = is_set() && lateness.is_none();
        if !in_time {
            give_up();
        }
        in_time
    }
}
