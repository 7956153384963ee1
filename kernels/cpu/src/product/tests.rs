use super::*;
use crate::Isa;
use crate::simd::with_simd;
use strata_gguf::{Rng, dequantize, random_blocks};
use strata_ops::exact::{self, GROUP};

fn normals(seed: u64, len: usize) -> Vec<f32> {
    let mut rng = Rng::new(seed);
    (0..len).map(|_| rng.normal()).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// Three tiles: a pair, and one alone.
const MATRIX_ROWS: usize = 3 * tile::ROWS;

/// Multiplies a matrix by the rows of `values`, `step` of them at a time.
fn multiply(isa: Isa, ty: WeightType, rows: &[u8], values: &[f32], width: usize, step: usize) -> Vec<f32> {
    let (isa, count) = (isa.verify().unwrap(), values.len() / width);
    let mut bytes = vec![0; rows.len()];
    tile::pack(ty, width, rows, &mut bytes);
    let tiled = Tiled { shape: Shape::new(ty, width, MATRIX_ROWS, false), bytes: &bytes };
    let mut groups = vec![Group::default(); values.len() / GROUP];
    with_simd!(isa, |s| quantize(s, values, &mut groups));
    let (input, mut results) = (Input { values, groups: &groups, width }, vec![[[0.0; WIDTH]; 3]; count]);
    for first in (0..count).step_by(step) {
        tiled.products(isa, 0..3, input, Rows::Consecutive(first..count.min(first + step)), |tile, lines| {
            results[first..].iter_mut().zip(lines).for_each(|(row, line)| row[tile] = *line);
        });
    }
    results.concat().concat()
}

/// The values that a product of this type sees.
fn rounded(ty: WeightType, values: &[f32]) -> Vec<f32> {
    let round = |group: &[f32; GROUP]| {
        let mut codes = [0; GROUP];
        let scale = exact::quantize(group, &mut codes);
        codes.map(|code| f32::from(code) * scale)
    };
    if ty.is_float() { values.to_vec() } else { values.as_chunks().0.iter().flat_map(round).collect() }
}

fn check(ty: WeightType, rows: &[u8], values: &[f32], width: usize) {
    let expected = multiply(Isa::Portable, ty, rows, values, width, 1);
    let mut weights = vec![0.0; MATRIX_ROWS * width];
    dequantize(ty, rows, &mut weights);
    let inputs = rounded(ty, values);
    for (at, &result) in expected.iter().enumerate() {
        let pairs = weights[at % MATRIX_ROWS * width..][..width].iter().zip(&inputs[at / MATRIX_ROWS * width..]);
        let terms = pairs.map(|(&weight, &x)| f64::from(weight) * f64::from(x));
        let (sum, size): (f64, f64) = (terms.clone().sum(), terms.map(f64::abs).sum());
        assert!((f64::from(result) - sum).abs() <= 2e-6 * size, "{ty}, {width} wide: {result} is not {sum}");
    }
    for isa in Isa::available() {
        for step in [1, 2, 7, MAX_ROWS] {
            let results = multiply(isa, ty, rows, values, width, step);
            assert!(bits(&results) == bits(&expected), "{ty}, {width} wide, on {isa}, {step} rows at a time");
        }
    }
}

#[test]
fn every_type_has_the_same_bits_on_every_instruction_set_and_for_any_rows() {
    for &ty in WeightType::ALL {
        let block = ty.block_len().max(GROUP);
        for width in [block, 2304 + block] {
            let mut rows = vec![0; MATRIX_ROWS * ty.row_bytes(width)];
            random_blocks(ty, width as u64, 0.05, &mut rows);
            check(ty, &rows, &normals(1, 15 * width), width);
        }
    }
}

#[test]
fn the_largest_codes_do_not_saturate() {
    let width = 256;
    let values = [vec![1.0; width], vec![-1.0; width]].concat();
    for &ty in WeightType::ALL.iter().filter(|ty| !ty.is_float()) {
        for byte in [0x00, 0x7f, 0x80, 0xff] {
            // Words hold codes, and shorter elements scales, which must be finite. IQ1_M has its scale in words.
            let element = |&(size, count)| vec![if size == 4 { byte } else { 0x78 }; size * count];
            let mut block: Vec<u8> = tile::elements(ty).iter().flat_map(element).collect();
            if ty == WeightType::IQ1_M {
                block[55] &= 0x3f;
            }
            check(ty, &block.repeat(MATRIX_ROWS * width / ty.block_len()), &values, width);
        }
    }
}

#[test]
fn a_nan_in_the_input_reaches_the_result() {
    let mut values = normals(4, 64);
    values[40] = f32::NAN;
    let mut rows = vec![0; MATRIX_ROWS * WeightType::Q8_0.row_bytes(64)];
    random_blocks(WeightType::Q8_0, 5, 0.05, &mut rows);
    for isa in Isa::available() {
        assert!(multiply(isa, WeightType::Q8_0, &rows, &values, 64, 1).iter().all(|result| result.is_nan()), "{isa}");
    }
}
