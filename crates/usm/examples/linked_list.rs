//! The CPU builds a linked list in shared memory, and a kernel follows its pointers.

use usm::{Device, Grid, Indirect, Kernel, Pod, SharedBuffer, Zeroable};

const SOURCE: &str = "
typedef struct node {
    USM_GLOBAL const struct node* next;
    usm_u64 value;
} node;

USM_KERNEL void sum(USM_GLOBAL const node* at, USM_GLOBAL usm_u64* total) {
    for (*total = 0; at; at = at->next) *total += at->value;
}";

#[derive(Clone, Copy)]
#[repr(C)]
struct Node {
    /// The address of the next node, or 0.
    next: u64,
    value: u64,
}

// SAFETY: it is two integers, with no padding.
unsafe impl Zeroable for Node {}
// SAFETY: as above.
unsafe impl Pod for Node {}

fn sum(device: &Device) -> usm::Result<Kernel> {
    if device.backend() != "native" {
        return device.compile(SOURCE)?.kernel("sum");
    }
    // SAFETY: the launch declares every node as read, and the total as written.
    device.native_kernel("sum", |call| unsafe {
        let next = |node: &&Node| (node.next as *const Node).as_ref();
        let nodes = std::iter::successors((&*call.slice(0)).first(), next);
        (*call.slice::<u64>(1))[0] = nodes.map(|node| node.value).sum();
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    const N: u64 = 1000;
    let device = Device::from_env()?;
    let (queue, sum) = (device.queue()?, sum(&device)?);

    // The head is a buffer of its own, which points to the last of the others.
    let mut nodes: SharedBuffer<Node> = queue.alloc(N as usize)?;
    let mut next = 0;
    for (node, value) in nodes.host_mut()?.iter_mut().zip(1..) {
        *node = Node { next, value };
        next = std::ptr::from_ref(node).addr() as u64;
    }
    let head: SharedBuffer<Node> = queue.alloc_from(&[Node { next, value: 0 }])?;
    let mut total: SharedBuffer<u64> = queue.alloc(1)?;
    // SAFETY: the list ends, and each of its nodes is in `head` or in `nodes`.
    unsafe { queue.launch(&sum, Grid::new(1, 1), (&head, &mut total, Indirect(&nodes))) }?;

    let total = total.host()?[0];
    assert_eq!(total, N * (N + 1) / 2);
    println!("{device}: the values of {N} nodes add up to {total}");
    Ok(())
}
