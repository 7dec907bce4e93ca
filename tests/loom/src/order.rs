//! The real record of a block's uses, over lines whose work never ends.

#[path = "../../../crates/usm/src/order/uses.rs"]
mod uses;

pub(crate) use uses::{Mode, Uses};

pub(crate) mod capture {
    pub(crate) fn is_under_way() -> bool {
        false
    }
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Line(pub(crate) u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    pub(crate) line: &'static Line,
    pub(crate) number: u64,
}

impl Stamp {
    fn is_done(self) -> bool {
        self.number == 0
    }
}

#[derive(Default)]
pub(crate) struct Stamps(pub(crate) std::collections::BTreeSet<Stamp>);

impl Stamps {
    fn add(&mut self, stamp: Stamp) {
        self.0.extend((!stamp.is_done()).then_some(stamp));
    }
}
