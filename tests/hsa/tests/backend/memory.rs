//! Each kind and grain comes from the right place, as the runtime sees it.

use hsa_sys::{
    hsa_amd_memory_pool_global_flag_t as Flag, hsa_amd_pointer_type_t as PointerType,
    hsa_amd_svm_attribute_t as Svm, hsa_amd_svm_model_t as Model,
};
use usm::{
    Advice, Buffer, DeviceBuffer, Error, Grain, Handle, HostBuffer, Location, Options,
    SharedBuffer, SharedMemory, UsmKind, kind,
};

use crate::machine::{old, on, one, two};
use crate::rocr::{pointer_info, svm_attribute};
use crate::{MIB, both, gpu, queue};

const FINE: u32 = Flag::HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED.0;
const COARSE: u32 = Flag::HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED.0;

/// A buffer of the default grain, a fine one and a coarse one, which the GPU has filled.
fn grains<K: UsmKind>() -> [Buffer<u8, K>; 3] {
    let grain = |grain| Options::new().grain(grain);
    [Options::new(), grain(Grain::Fine), grain(Grain::Coarse)].map(|options| {
        let queue = queue();
        let mut buffer = queue.alloc_with(MIB, options).expect("the grain is usable");
        queue.fill(&mut buffer, 9).expect("the grain is usable");
        assert!(queue.to_vec(&buffer).expect("the grain is usable") == [9; MIB]);
        buffer
    })
}

fn flags<K: UsmKind>(buffer: Buffer<u8, K>) -> u32 {
    pointer_info(buffer.as_ptr()).0.global_flags
}

fn reaches(ordinal: u32, at: *const u8) -> bool {
    pointer_info(at).1.contains(&gpu(ordinal).raw().handle())
}

#[test]
fn pools_are_of_the_grain_asked_for() {
    on(both(), || {
        assert_eq!(grains::<kind::Host>().map(flags), [FINE, FINE, COARSE]);
        assert_eq!(grains::<kind::Device>().map(flags), [COARSE, FINE, COARSE]);
    })
    .passes();
}

#[test]
fn a_lone_gpu_has_fine_grained_memory_of_extended_scope() {
    on([one()], || {
        let [_, fine, _] = grains::<kind::Device>().map(flags);
        assert_eq!(fine & COARSE, 0);
    })
    .passes();
}

#[test]
fn a_grain_that_is_missing_is_refused() {
    on([old().with("KFD_SIM_GPUS", 1)], || {
        let fine = Options::new().grain(Grain::Fine);
        let refused = queue().alloc_with::<u8, kind::Device>(1, fine).err();
        assert!(matches!(refused, Some(Error::Unsupported(why)) if why.contains("fine-grained")));
    })
    .passes();
}

#[test]
fn host_memory_is_granted_to_all_and_device_memory_to_a_peer_that_uses_it() {
    on(both(), || {
        let (owner, peer) = (queue(), gpu(1).queue().unwrap());
        let host: HostBuffer<u8> = owner.alloc(1).unwrap();
        assert!(reaches(0, host.as_ptr()) && reaches(1, host.as_ptr()));

        let earlier: DeviceBuffer<u8> = owner.alloc_from(&[1; MIB]).unwrap();
        assert!(!reaches(1, earlier.as_ptr()));
        let mut theirs: DeviceBuffer<u8> = peer.alloc(MIB).unwrap();
        peer.copy(&earlier, &mut theirs).unwrap();

        let dedicated = Options::new().dedicated();
        let mut later: DeviceBuffer<u8> = owner.alloc_with(MIB, dedicated).unwrap();
        peer.copy(&theirs, &mut later).unwrap();
        assert!(owner.to_vec(&later).unwrap() == [1; MIB]);
        // The peer's own engines did both copies.
        assert!(!reaches(0, theirs.as_ptr()));
    })
    .passes();
}

#[test]
fn shared_memory_is_svm_that_takes_hints() {
    on(both(), || {
        assert_eq!(gpu(0).info().shared_memory, SharedMemory::Migrating);
        let model = |buffer: SharedBuffer<u8>| {
            let pointer_type = pointer_info(buffer.as_ptr()).0.type_;
            assert_eq!(pointer_type, PointerType::HSA_EXT_POINTER_TYPE_UNKNOWN);
            Model(svm_attribute(buffer.as_ptr(), Svm::HSA_AMD_SVM_ATTRIB_GLOBAL_FLAG) as u32)
        };
        let fine = Model::HSA_AMD_SVM_GLOBAL_FLAG_FINE_GRAINED;
        let coarse = Model::HSA_AMD_SVM_GLOBAL_FLAG_COARSE_GRAINED;
        assert_eq!(grains().map(model), [fine, fine, coarse]);

        let (queue, agent) = (gpu(1).queue().unwrap(), gpu(1).raw().handle() as u64);
        let buffer: SharedBuffer<u8> = queue.alloc(MIB).unwrap();
        let get = |attribute| {
            queue.finish().unwrap();
            svm_attribute(buffer.as_ptr(), attribute)
        };
        queue.prefetch(&buffer, Location::Device).unwrap();
        assert_eq!(get(Svm::HSA_AMD_SVM_ATTRIB_PREFETCH_LOCATION), agent);
        queue.prefetch(&buffer, Location::Host).unwrap();
        assert!(![0, agent].contains(&get(Svm::HSA_AMD_SVM_ATTRIB_PREFETCH_LOCATION)));

        let advice = || {
            let read_mostly = get(Svm::HSA_AMD_SVM_ATTRIB_READ_MOSTLY) != 0;
            (read_mostly, get(Svm::HSA_AMD_SVM_ATTRIB_PREFERRED_LOCATION))
        };
        queue.advise(&buffer, Advice::ReadMostly).unwrap();
        queue
            .advise(&buffer, Advice::Prefer(Location::Device))
            .unwrap();
        assert_eq!(advice(), (true, agent));
        queue.advise(&buffer, Advice::Reset).unwrap();
        assert_eq!(advice(), (false, 0));
    })
    .passes();
}

#[test]
fn without_svm_shared_memory_is_pinned_and_hints_do_nothing() {
    on(
        [two(), old()].map(|machine| machine.with("KFD_SIM_SVM", 0)),
        || {
            assert_eq!(gpu(0).info().shared_memory, SharedMemory::Pinned);
            assert_eq!(grains::<kind::Shared>().map(flags), [FINE, FINE, COARSE]);

            let queue = queue();
            let buffer: SharedBuffer<u8> = queue.alloc_from(&[4]).unwrap();
            let owner = pointer_info(buffer.as_ptr()).0.agentOwner.handle as Handle;
            assert!(owner != gpu(0).raw().handle() && reaches(0, buffer.as_ptr()));
            queue.prefetch(&buffer, Location::Device).unwrap();
            queue.advise(&buffer, Advice::ReadMostly).unwrap();
            queue.finish().unwrap();
            assert_eq!(buffer.host().unwrap(), [4]);
            assert_eq!(crate::sim().usage().svm_bytes, 0);
        },
    )
    .passes();
}
