//! The files under `/sys` that describe the machine: one CPU node, then a node for each GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};

use crate::settings::{Gpu, Settings};
use crate::{Result, abi, stop};

pub(crate) const ROOT: &str = "/sys/devices/virtual/kfd/kfd/topology";

const HEAP_SYSTEM: u64 = 0;
/// Device memory that the CPU cannot map.
const HEAP_PRIVATE: u64 = 2;
const LINK_PCIE: u64 = 2;
const LINK_XGMI: u64 = 11;
const CAPABILITY_WATCH_POINTS: u64 = 0x280;
const CAPABILITY_AQL_DOORBELLS: u64 = 2 << 12;
const CAPABILITY_SVM: u64 = 1 << 27;
const FIRST_SIMD: u64 = 0x8000_1000;

/// Lines of `name value`.
macro_rules! properties {
    ($($name:ident: $value:expr),* $(,)?) => {
        [$(format!("{} {}\n", stringify!($name), $value)),*].concat()
    };
}

/// The text of each file, by its path below [`ROOT`].
pub(crate) struct Topology(BTreeMap<String, String>);

impl Topology {
    pub(crate) fn new(settings: &Settings) -> Self {
        let system = properties!(platform_oem: 0, platform_id: 0, platform_rev: 0);
        let mut topology = Self(BTreeMap::from([
            ("generation_id".into(), "1\n".into()),
            ("system_properties".into(), system),
        ]));
        topology.add_cpu(settings);
        settings
            .gpus()
            .for_each(|gpu| topology.add_gpu(settings, gpu));
        topology
    }

    pub(crate) fn file(&self, path: &str) -> Result<&str> {
        self.0.get(path).map(String::as_str).ok_or(libc::ENOENT)
    }

    /// A directory with the same entries as `path`, whose entries are numbered from 0.
    ///
    /// The runtime only counts them. So one empty tree in the temporary directory serves every
    /// process that needs that count, and none has to clean up.
    pub(crate) fn directory(&self, path: &str) -> Result<File> {
        let below = |file| str::strip_prefix(file, path)?.split('/').nth(1);
        let entries: BTreeSet<_> = self.0.keys().filter_map(|file| below(file)).collect();
        if entries.is_empty() {
            return Err(libc::ENOENT);
        }
        // SAFETY: `getuid` has no preconditions.
        let user = unsafe { libc::getuid() };
        let directory = std::env::temp_dir().join(format!("usm-kfd-sim-{user}/{}", entries.len()));
        let made = (0..entries.len())
            .try_for_each(|entry| fs::create_dir_all(directory.join(entry.to_string())))
            .and_then(|()| File::open(&directory));
        Ok(made.unwrap_or_else(|error| stop(format!("{}: {error}", directory.display()))))
    }

    fn add(&mut self, node: usize, file: &str, text: String) {
        self.0.insert(format!("nodes/{node}/{file}"), text);
    }

    fn add_cpu(&mut self, settings: &Settings) {
        // SAFETY: `sysconf` has no preconditions.
        let [cores, pages] = [libc::_SC_NPROCESSORS_ONLN, libc::_SC_PHYS_PAGES]
            .map(|name| unsafe { libc::sysconf(name) } as u64);
        let node = properties! {
            cpu_cores_count: cores, simd_count: 0, cpu_core_id_base: 0,
            mem_banks_count: 1, caches_count: 0, io_links_count: settings.gpus,
            max_engine_clk_ccompute: 3000,
        };
        self.add_node(0, 0, node, settings);
        self.add_memory(0, HEAP_SYSTEM, pages * abi::PAGE, 64);
    }

    fn add_gpu(&mut self, settings: &Settings, gpu: Gpu) {
        let (index, target, hive) = (gpu.0 + 1, settings.target, u64::from(settings.gpus > 1));
        let svm = if settings.svm { CAPABILITY_SVM } else { 0 };
        let node = properties! {
            cpu_cores_count: 0, simd_count: 16, simd_id_base: FIRST_SIMD,
            mem_banks_count: 1, caches_count: 2, io_links_count: settings.gpus,
            array_count: 1, simd_arrays_per_engine: 1, cu_per_simd_array: 4, simd_per_cu: 4,
            max_waves_per_simd: 8, wave_front_size: target.wavefront, max_slots_scratch_cu: 32,
            lds_size_in_kb: 64, gds_size_in_kb: 0, num_gws: 0, local_mem_size: 0, num_xcc: 1,
            gfx_target_version: target.version, vendor_id: 0x1002, device_id: target.device_id,
            domain: 0, location_id: index << 8, drm_render_minor: 128 + gpu.0,
            unique_id: gpu.id(), hive_id: hive,
            num_sdma_engines: 2, num_sdma_xgmi_engines: 2 * hive, num_sdma_queues_per_engine: 8,
            num_cp_queues: 24, max_engine_clk_fcompute: 1700, fw_version: 200, sdma_fw_version: 8,
            capability: CAPABILITY_WATCH_POINTS | CAPABILITY_AQL_DOORBELLS | svm,
        };
        self.add_node(index, gpu.id(), node, settings);
        self.add_memory(index, HEAP_PRIVATE, settings.vram, 4096);
        for (cache, kib) in [16, 8192].into_iter().enumerate() {
            let text = properties! {
                processor_id_low: FIRST_SIMD, level: cache + 1, size: kib, cache_line_size: 64,
                cache_lines_per_tag: 1, association: 4, latency: 0, type: 9, sibling_map: "1,0,0,0",
            };
            self.add(index, &format!("caches/{cache}/properties"), text);
        }
    }

    /// Adds a node with a link to every other.
    fn add_node(&mut self, node: usize, id: u32, properties: String, settings: &Settings) {
        self.add(node, "gpu_id", format!("{id}\n"));
        self.add(node, "properties", properties);
        for (link, to) in (0..=settings.gpus).filter(|&to| to != node).enumerate() {
            let text = properties! {
                type: if node == 0 || to == 0 { LINK_PCIE } else { LINK_XGMI },
                version_major: 0, version_minor: 0, node_from: node, node_to: to, weight: 20,
                min_latency: 0, max_latency: 0, min_bandwidth: 312, max_bandwidth: 32000,
                recommended_transfer_size: 0, flags: 1,
            };
            self.add(node, &format!("io_links/{link}/properties"), text);
        }
    }

    fn add_memory(&mut self, node: usize, heap: u64, bytes: u64, bus_bits: u32) {
        let text = properties! {
            heap_type: heap, size_in_bytes: bytes, flags: 0, width: bus_bits, mem_clk_max: 1600,
        };
        self.add(node, "mem_banks/0/properties", text);
    }
}
