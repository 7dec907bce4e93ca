//! What can be passed to a kernel.

use bytemuck::Pod;
use smallvec::SmallVec;
use usm_core::Arg;

use crate::order::Touch;
use crate::{Access, Buffer, Span, SpanMut};

/// A launch with more arguments or buffers than this allocates.
const INLINE: usize = 32;

/// Something that a kernel is passed.
///
/// | Type | The kernel gets | Ordered as |
/// |---|---|---|
/// | any [`Pod`] value | its bytes | |
/// | `&Buffer`, [`Span`] | a pointer, null if it is empty | a read |
/// | `&mut Buffer`, [`SpanMut`] | the same | a write |
/// | [`Access`] | the same | it says |
/// | [`Indirect`] | nothing | what it wraps |
///
/// A type of your own can stand for several parameters:
///
/// ```
/// use usm::{Access, Argument, ArgumentList, DeviceBuffer};
///
/// struct Matrix {
///     cells: DeviceBuffer<f32>,
///     columns: u32,
/// }
///
/// impl Argument for &Matrix {
///     fn add_to<'a>(&'a self, list: &mut ArgumentList<'a>) {
///         list.buffer(Access::read(&self.cells));
///         self.columns.add_to(list);
///     }
/// }
/// ```
pub trait Argument {
    /// Appends what the kernel gets.
    fn add_to<'a>(&'a self, list: &mut ArgumentList<'a>);
}

/// All that a kernel is passed: a tuple of up to 16 [`Argument`]s, or any number in a
/// `&[&dyn Argument]`.
pub trait Arguments {
    /// Appends each in turn.
    fn add_all<'a>(&'a self, list: &mut ArgumentList<'a>);
}

/// Declares memory that a kernel reaches through pointers stored elsewhere, and takes up no
/// parameter: `Indirect(&nodes)` reads, and `Indirect(&mut nodes)` writes.
#[derive(Clone, Copy, Debug)]
pub struct Indirect<A>(pub A);

/// The arguments of one launch, as they are collected.
pub struct ArgumentList<'a> {
    pub(super) args: SmallVec<[Arg<'a>; INLINE]>,
    pub(super) touches: SmallVec<[Touch<'a>; INLINE]>,
    pub(super) indirect: SmallVec<[*mut u8; INLINE]>,
}

impl<'a> ArgumentList<'a> {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            args: SmallVec::new(),
            touches: SmallVec::new(),
            indirect: SmallVec::new(),
        }
    }

    /// Appends a value, given as its bytes.
    #[inline]
    pub fn value(&mut self, bytes: &'a [u8]) {
        self.args.push(Arg::Value(bytes));
    }

    /// Appends a pointer to a buffer or span, and has the launch ordered for it.
    #[inline]
    pub fn buffer(&mut self, Access { bytes, mode }: Access<'a>) {
        let mut ptr = std::ptr::null_mut();
        if bytes.len > 0 {
            ptr = bytes.ptr();
            self.touches.push(bytes.touch(mode));
        }
        let bytes = bytes.len;
        self.args.push(Arg::Memory { ptr, bytes });
    }
}

impl<T: Pod> Argument for T {
    #[inline]
    fn add_to<'a>(&'a self, list: &mut ArgumentList<'a>) {
        list.value(bytemuck::bytes_of(self));
    }
}

/// Implements [`Argument`] for what converts to a span.
macro_rules! memory {
    ($($type:ty => |$this:ident| $access:expr,)*) => {$(
        impl<T: Pod, K> Argument for $type {
            #[inline]
            fn add_to<'a>(&'a self, list: &mut ArgumentList<'a>) {
                let $this = self;
                list.buffer($access);
            }
        }
    )*};
}

// The exclusive borrows last as long as the arguments do.
memory! {
    &Buffer<T, K> => |buffer| Access::read(*buffer),
    Span<'_, T, K> => |span| Access::read(span),
    &mut Buffer<T, K> => |buffer| Access::write_shared(&**buffer),
    SpanMut<'_, T, K> => |span| Access::write_shared(span),
    &mut SpanMut<'_, T, K> => |span| Access::write_shared(&**span),
}

impl Argument for Access<'_> {
    #[inline]
    fn add_to<'a>(&'a self, list: &mut ArgumentList<'a>) {
        list.buffer(*self);
    }
}

impl<A: Argument> Argument for Indirect<A> {
    fn add_to<'a>(&'a self, list: &mut ArgumentList<'a>) {
        let passed = list.args.len();
        self.0.add_to(list);
        for arg in list.args.drain(passed..) {
            if let Arg::Memory { ptr, bytes: 1.. } = arg {
                list.indirect.push(ptr);
            }
        }
    }
}

impl Arguments for &[&dyn Argument] {
    fn add_all<'a>(&'a self, list: &mut ArgumentList<'a>) {
        self.iter().for_each(|argument| argument.add_to(list));
    }
}

impl Arguments for () {
    fn add_all<'a>(&'a self, _: &mut ArgumentList<'a>) {}
}

/// Implements [`Arguments`] for a tuple of these types, and for each shorter one.
macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Argument, $($rest: Argument),*> Arguments for ($first, $($rest),*) {
            #[inline]
            #[allow(non_snake_case)]
            fn add_all<'a>(&'a self, list: &mut ArgumentList<'a>) {
                let ($first, $($rest),*) = self;
                $first.add_to(list);
                $($rest.add_to(list);)*
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
