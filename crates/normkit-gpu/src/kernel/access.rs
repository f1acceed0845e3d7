//! The kernels' types, and how they reach their buffers and scalars.

use cubecl::frontend::slice;
use cubecl::intrinsic;
use cubecl::ir::dialect::general::ReadScalarOp;
use cubecl::ir::{ConstantValue, ElemType, FloatKind, UIntKind};
use cubecl::prelude::*;
use cubecl::{define_scalar, define_size};
use normkit::DType;
use normkit::backend::Stored;

use super::{Arguments, Form, Number, Role, Size, Variant, ptx};

// The arithmetic's type, the device's widest, and the integers of their sizes.
define_scalar!(pub Real);
define_scalar!(pub Wide);
define_scalar!(pub Bits);
define_scalar!(pub Word);
define_size!(pub Width);
define_size!(pub Lanes);
define_size!(pub Spread);
// What the buffer in hand holds in one element, and the values and the 32-bit words in that.
define_scalar!(pub Held);
define_size!(pub HeldCount);
define_size!(pub ValueCount);
define_size!(pub WordCount);

/// One vector of a tensor.
pub type Values = Vector<Real, Width>;
pub type Flags = Vector<bool, Width>;
/// A value for each slot of a unit.
pub type Pooled = Vector<Real, Lanes>;
/// A value for each parameter that one vector of a layer or RMS norm has.
pub type Tally = Vector<Real, Spread>;
/// A slot's moments, sums or coefficients.
pub type Four = Vector<Real, Const<4>>;

fn element_type(stored: Stored) -> ElemType {
    match stored {
        Stored::Float(DType::F32) => ElemType::Float(FloatKind::F32),
        Stored::Float(DType::F64) => ElemType::Float(FloatKind::F64),
        Stored::Float(DType::F16) => ElemType::Float(FloatKind::F16),
        Stored::Float(DType::BF16) => ElemType::Float(FloatKind::BF16),
        Stored::Bool => ElemType::UInt(UIntKind::U8),
        Stored::Int32 => ElemType::UInt(UIntKind::U32),
        Stored::Int64 => ElemType::UInt(UIntKind::U64),
    }
}

fn hold(scope: &Scope, role: Role, v: Variant) {
    let (stored, count, words) = (v.stored(role), v.count(role), v.bytes(role) / 4);
    let as_words = (element_type(Stored::Int32), words);
    let (held, held_count) = match stored {
        Stored::Float(DType::F64) if v.portable => (element_type(Stored::Float(DType::F32)), 2),
        Stored::Int64 if v.portable => as_words,
        Stored::Bool if words > 0 => as_words,
        _ if v.packed(role).is_some() && words > 0 => as_words,
        _ if v.packed(role).is_some() => (ElemType::UInt(UIntKind::U16), 1),
        _ => (element_type(stored), count),
    };
    scope.register_type::<Held>(held);
    scope.register_size::<HeldCount>(held_count);
    scope.register_size::<ValueCount>(count);
    scope.register_size::<WordCount>(words.max(1));
}

/// Declares the types, the buffers and the scalars.
pub fn declare(builder: &mut KernelBuilder, v: Variant) {
    let word = if v.portable { Stored::Int32 } else { Stored::Int64 };
    builder.register_type::<Real>(element_type(Stored::Float(v.real())));
    builder.register_type::<Wide>(element_type(Stored::Float(v.wide())));
    builder.register_type::<Bits>(element_type(if v.double {
        Stored::Int64
    } else {
        Stored::Int32
    }));
    builder.register_type::<Word>(element_type(word));
    builder.register_size::<Width>(v.width);
    builder.register_size::<Lanes>(v.lanes());
    builder.register_size::<Spread>(v.width / v.lanes());
    for role in v.roles() {
        hold(&builder.scope, role, v);
        let element = if role == Role::Signs && v.portable && v.job == super::Job::Forward {
            Atomic::<u32>::__expand_as_type(&builder.scope)
        } else {
            Vector::<Held, HeldCount>::__expand_as_type(&builder.scope)
        };
        builder.buffer(element);
    }
    for _ in 0..if v.portable { Arguments::WORDS } else { Arguments::FIRST_ORIGIN } {
        builder.scalar(element_type(word));
    }
}

#[cube]
fn word(#[comptime] index: usize) -> Word {
    intrinsic!(|scope| {
        let word = Word::__expand_as_type(scope);
        scope.register_with_result(&ReadScalarOp::new(scope.ctx_mut(), word, index)).into()
    })
}

#[cube]
pub fn size(#[comptime] name: Size) -> usize {
    usize::cast_from(word(comptime![name as usize]))
}

/// A size that is known to be below 2^32.
#[cube]
pub fn small(#[comptime] name: Size) -> u32 {
    u32::cast_from(word(comptime![name as usize]))
}

#[cube]
pub fn flag(#[comptime] name: Size) -> bool {
    small(name) != 0
}

/// The quotient and the remainder. A GPU has no instruction that divides integers.
#[cube]
pub fn divide(dividend: u32, #[comptime] name: Size) -> (u32, u32) {
    let reciprocal = u32::cast_from(word(comptime![name.reciprocal().expect("a divisor")]));
    // This is at most 1 too small.
    let (quotient, divisor) = (dividend.mul_hi(reciprocal), small(name));
    let rest = dividend - quotient * divisor;
    let short = rest >= divisor;
    (select(short, quotient + 1, quotient), select(short, rest - divisor, rest))
}

#[cube]
pub fn wide_number(#[comptime] name: Number) -> Wide {
    Wide::reinterpret(word(comptime![Arguments::FIRST_NUMBER + name as usize]))
}

#[cube]
fn single_number(#[comptime] name: Number) -> f32 {
    f32::reinterpret(u32::cast_from(word(comptime![Arguments::FIRST_SINGLE + name as usize])))
}

/// A kernel in `f32` has no instruction in `f64` for it.
#[cube]
pub fn number(#[comptime] name: Number) -> Real {
    intrinsic!(|scope| match Real::elem_type(scope).size() {
        4 => Real::__expand_cast_from(scope, single_number::expand(scope, name)),
        _ => Real::__expand_cast_from(scope, wide_number::expand(scope, name)),
    })
}

/// A constant with all the digits that its type holds.
#[cube]
pub fn constant<F: Scalar>(#[comptime] value: f64) -> F {
    intrinsic!(|scope| F::elem_type(scope).constant(ConstantValue::Float(value)).into())
}

#[cube]
pub fn real(#[comptime] value: f64) -> Real {
    constant::<Real>(value)
}

#[cube]
pub fn splat(#[comptime] value: f64) -> Values {
    Values::new(real(value))
}

#[cube]
pub fn four(first: Real, second: Real, third: Real, fourth: Real) -> Four {
    let mut all = Four::new(first);
    all.insert(1usize, second);
    all.insert(2usize, third);
    all.insert(3usize, fourth);
    all
}

#[cube]
fn buffer<T: CubePrimitive>(#[comptime] role: Role, #[comptime] v: Variant) -> &'static mut [T] {
    intrinsic!(|scope| {
        hold(scope, role, v);
        let origin = if v.portable {
            let origin = word::expand(scope, Arguments::FIRST_ORIGIN + role as usize);
            usize::__expand_cast_from(scope, origin)
        } else {
            0usize.into_expand(scope)
        };
        let position = v.roles().take_while(|&other| other != role).count();
        let (all, len) = (scope.kernel_arg(position), 0usize.into_expand(scope));
        scope.create_kernel_ref(slice::from_raw_parts::<T>(scope, all, origin, len))
    })
}

/// Reads one element of a buffer, and converts it.
#[cube]
pub fn load<T: CubePrimitive>(#[comptime] role: Role, index: usize, #[comptime] v: Variant) -> T {
    let all = buffer::<Vector<Held, HeldCount>>(role, v);
    if comptime![v.packed(role).is_some()] {
        T::cast_from(ptx::unpack(all[index], role, v))
    } else {
        T::cast_from(all[index])
    }
}

/// Reads the bytes of a vector's booleans, four to a word.
#[cube]
pub fn load_words(#[comptime] role: Role, index: usize, #[comptime] v: Variant) -> Sequence<u32> {
    let all = buffer::<Vector<Held, HeldCount>>(role, v);
    let held = all[index];
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for word in 0..comptime![v.width / 4] {
        words.push(u32::cast_from(held.extract(word)));
    }
    words
}

#[cube]
fn to_held<T: CubePrimitive>(
    value: T,
    #[comptime] role: Role,
    #[comptime] v: Variant,
) -> Vector<Held, HeldCount> {
    if comptime![v.packed(role).is_some()] {
        ptx::pack(Vector::<f32, ValueCount>::cast_from(value), role, v)
    } else {
        Vector::<Held, HeldCount>::cast_from(value)
    }
}

/// The values, rounded as a tensor stores them.
#[cube]
pub fn as_stored(#[comptime] role: Role, values: Values, #[comptime] v: Variant) -> Values {
    let _held = buffer::<Vector<Held, HeldCount>>(role, v);
    let held = to_held::<Values>(values, role, v);
    if comptime![v.packed(role).is_some()] {
        Values::cast_from(ptx::unpack(held, role, v))
    } else {
        rounded::<Real, Width>(Values::cast_from(held), v)
    }
}

#[cube]
pub fn store<T: CubePrimitive>(
    #[comptime] role: Role,
    index: usize,
    value: T,
    #[comptime] v: Variant,
) {
    let all = buffer::<Vector<Held, HeldCount>>(role, v);
    let held = to_held::<T>(value, role, v);
    if comptime![!v.portable && !v.has_as(role, Form::Values) && v.bytes(role) >= 8] {
        let words = Vector::<u32, WordCount>::reinterpret(held);
        ptx::store_words(
            all.slice_mut(index, index + 1).as_mut_ptr(),
            words,
            comptime![v.bytes(role) / 4],
        );
    } else {
        all[index] = held;
    }
}

#[cube]
pub fn load_byte(#[comptime] role: Role, index: usize, #[comptime] v: Variant) -> u32 {
    if comptime![v.portable] {
        (load::<u32>(role, index / 4, v) >> (index as u32 % 4 * 8)) & 255
    } else {
        load::<u32>(role, index, v)
    }
}

#[cube]
pub fn store_byte(#[comptime] role: Role, index: usize, byte: u32, #[comptime] v: Variant) {
    if comptime![v.portable] {
        let (all, shift) = (buffer::<Atomic<u32>>(role, v), index as u32 % 4 * 8);
        all[index / 4].fetch_and(((byte ^ 255) << shift) ^ 0xffff_ffffu32);
        all[index / 4].fetch_or(byte << shift);
    } else {
        store::<u32>(role, index, byte, v);
    }
}

/// A 64-bit integer as its low and its high half.
#[cube]
pub fn load_halves(
    #[comptime] role: Role,
    index: usize,
    #[comptime] v: Variant,
) -> Vector<u32, Const<2>> {
    if comptime![v.portable] {
        load::<Vector<u32, Const<2>>>(role, index, v)
    } else {
        Vector::<u32, Const<2>>::reinterpret(load::<u64>(role, index, v))
    }
}

/// The value as it was rounded. Shader compilers would otherwise simplify `(a + b) - a` to `b`.
#[cube]
pub fn rounded<F: Scalar, N: cubecl::prelude::Size>(
    value: Vector<F, N>,
    #[comptime] v: Variant,
) -> Vector<F, N> {
    if comptime![v.portable] {
        let bits = Vector::<u32, N>::reinterpret(value) ^ Vector::new(small(Size::Zero));
        Vector::<F, N>::reinterpret(bits)
    } else {
        value
    }
}

#[cube]
pub fn kept<F: Scalar>(value: F, #[comptime] v: Variant) -> F {
    rounded::<F, Const<1>>(Vector::new(value), v).extract(0usize)
}

/// The rounded sum, and exactly what the rounding lost.
#[cube]
pub fn two_sum<F: Float>(a: F, b: F, #[comptime] v: Variant) -> (F, F) {
    let sum = kept::<F>(a + b, v);
    let from_b = kept::<F>(sum - a, v);
    let from_a = kept::<F>(sum - from_b, v);
    (sum, kept::<F>(a - from_a, v) + kept::<F>(b - from_b, v))
}

#[cube]
pub fn is_finite<F: Float>(value: F) -> bool {
    let single = Vector::<F, Const<1>>::new(value);
    !single.is_nan().or(single.is_inf()).extract(0usize)
}
