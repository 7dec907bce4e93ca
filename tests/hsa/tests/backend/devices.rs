//! Descriptions of agents.

use usm::backend::{Details, Segment};
use usm::{DeviceType, Grain};

use crate::machine::{old, on, setting, targets, two};
use crate::{both, gpu};

#[test]
fn a_gpu_is_described_as_rocminfo_does() {
    on([targets(two()), vec![old()]].concat(), || {
        let (info, target) = (gpu(1).info(), setting("KFD_SIM_TARGET", "gfx90a"));
        let (capability, wavefront) = match &*target {
            "gfx90a" => ((9, 0), 64),
            "gfx942" => ((9, 4), 64),
            _ => ((11, 0), 32),
        };
        assert_eq!((&*info.name, &*info.vendor), ("Simulated AMD GPU", "AMD"));
        assert_eq!(info.isa, Some(target));
        assert_eq!(info.compute_capability, Some(capability));
        assert_eq!(info.warp_width, Some(wavefront));
        assert_eq!((info.memory_bytes, info.peers), (4 << 30, vec![0]));
        assert_eq!(info.pci_address.as_deref(), Some("0000:02:00.0"));
        assert!(info.uuid.is_some() && info.uuid != gpu(0).info().uuid);

        let extensions = info.details.extensions.clone();
        assert!(extensions.contains(&"HSA_EXTENSION_AMD_PROFILER".into()));
        let details = Details {
            version: Some("1.1".into()),
            features: vec!["kernel dispatch".into()],
            machine_model: Some("large".into()),
            profile: Some("base".into()),
            rounding_modes: vec!["nearest".into()],
            fast_f16: Some(true),
            max_workgroup_size: Some(1024),
            max_workgroup_dims: Some([1024; 3]),
            max_grid_size: Some(u32::MAX.into()),
            max_grid_dims: Some([u32::MAX.into(); 3]),
            max_fbarriers: Some(32),
            max_queues: Some(128),
            min_queue_size: Some(64),
            max_queue_size: Some(131_072),
            queue_type: Some("multi".into()),
            node: Some(2),
            cache_bytes: vec![16 << 10, 8 << 20],
            extensions,
        };
        assert_eq!(info.details, details);

        let coarse = info
            .pools
            .iter()
            .find(|p| p.grain == Some(Grain::Coarse))
            .unwrap();
        assert!(coarse.allocates && coarse.segment == Segment::Global);
        assert_eq!(
            [coarse.granule_bytes, coarse.alignment_bytes],
            [Some(4096); 2]
        );
        assert_eq!([coarse.kernarg, coarse.accessible_by_all], [Some(false); 2]);
        let group = info
            .pools
            .iter()
            .find(|p| p.segment == Segment::Group)
            .unwrap();
        assert_eq!((group.size_bytes, group.allocates), (64 << 10, false));
    })
    .passes();
}

#[test]
fn the_cpu_is_described_but_not_usable() {
    on(both(), || {
        let backends = usm::backends().unwrap();
        let hsa = backends.iter().find(|found| found.name == "hsa").unwrap();
        let [(cpu, _why)] = &hsa.unusable[..] else {
            panic!("{:?}", hsa.unusable);
        };
        assert_eq!((hsa.devices.len(), cpu.device_type), (2, DeviceType::Cpu));
        assert_eq!(cpu.details.profile.as_deref(), Some("full"));
        assert!(cpu.pools.iter().any(|pool| pool.kernarg == Some(true)));
        assert!(
            cpu.pools
                .iter()
                .all(|pool| pool.accessible_by_all == Some(true))
        );
        assert!(usm::Device::select("hsa:cpu").is_err());
    })
    .passes();
}
