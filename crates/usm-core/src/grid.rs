//! The shape of a launch.

/// A size in one, two or three dimensions: `usize`, `[usize; 2]` or `[usize; 3]`.
pub trait Extent {
    /// How many axes it has.
    const DIMENSIONS: usize;

    /// The size along x, y and z, with 1 for an axis that it lacks.
    fn axes(self) -> [usize; 3];
}

impl Extent for usize {
    const DIMENSIONS: usize = 1;

    #[inline]
    fn axes(self) -> [usize; 3] {
        [self, 1, 1]
    }
}

impl<const N: usize> Extent for [usize; N] {
    const DIMENSIONS: usize = N;

    #[inline]
    fn axes(self) -> [usize; 3] {
        std::array::from_fn(|axis| self.get(axis).copied().unwrap_or(1))
    }
}

/// The work-items of a launch, in groups of equal size, and the local memory that each group gets.
///
/// ```
/// # use usm_core::Grid;
/// assert_eq!(Grid::covering(1000, 256), Grid::new(4, 256));
/// let tiles = Grid::covering([1920, 1080], [16, 16]).with_local_bytes(1024);
/// assert_eq!(tiles.groups(), [120, 68, 1]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    dimensions: usize,
    groups: [usize; 3],
    group_size: [usize; 3],
    local_bytes: usize,
}

impl Grid {
    /// So many groups (CUDA's blocks) of so many work-items (threads) each.
    #[inline]
    pub fn new<E: Extent>(groups: E, group_size: E) -> Self {
        const { assert!(matches!(E::DIMENSIONS, 1..=3), "a grid has 1 to 3 axes") };
        Self {
            dimensions: E::DIMENSIONS,
            groups: groups.axes(),
            group_size: group_size.axes(),
            local_bytes: 0,
        }
    }

    /// The fewest groups that have `items` work-items. The kernel has to leave any extra ones idle.
    #[inline]
    pub fn covering<E: Extent>(items: E, group_size: E) -> Self {
        let mut grid = Self::new(items, group_size);
        for (groups, size) in grid.groups.iter_mut().zip(grid.group_size) {
            *groups = groups.div_ceil(size.max(1));
        }
        grid
    }

    /// Gives each group this much dynamic local memory (CUDA's dynamic shared memory).
    #[inline]
    #[must_use]
    pub fn with_local_bytes(self, local_bytes: usize) -> Self {
        Self {
            local_bytes,
            ..self
        }
    }

    /// How many axes it has, from 1 to 3.
    #[inline]
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// The groups along each axis.
    #[inline]
    pub fn groups(&self) -> [usize; 3] {
        self.groups
    }

    /// A group's work-items along each axis.
    #[inline]
    pub fn group_size(&self) -> [usize; 3] {
        self.group_size
    }

    /// All work-items along each axis, or `usize::MAX` if there are more.
    #[inline]
    pub fn items(&self) -> [usize; 3] {
        std::array::from_fn(|axis| self.groups[axis].saturating_mul(self.group_size[axis]))
    }

    /// Each group's dynamic local memory.
    #[inline]
    pub fn local_bytes(&self) -> usize {
        self.local_bytes
    }
}
