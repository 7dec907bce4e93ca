//! The metadata of a code object of version 3 or later: a MessagePack map in an ELF note, as
//! [LLVM specifies](https://llvm.org/docs/AMDGPUUsage.html#code-object-v3-metadata).

use elf::ElfBytes;
use elf::abi::{EM_AMDGPU, SHT_NOTE};
use elf::endian::LittleEndian;
use elf::note::Note;
use rmpv::Value;
use usm_core::{Error, Parameter, Result};

const NT_AMDGPU_METADATA: u64 = 32;

/// What a code object says of one kernel. Sizes are in bytes.
#[derive(Clone, Debug)]
pub struct KernelMetadata {
    /// The name in the source.
    pub name: String,
    /// The name of its descriptor.
    pub symbol: String,
    /// Its arguments in order, hidden ones last.
    pub args: Vec<ArgMetadata>,
    /// The size of the block that holds them.
    pub kernarg_size: usize,
    /// The alignment of that block.
    pub kernarg_align: usize,
    /// Each group's static local memory.
    pub group_size: usize,
    /// Each work-item's scratch memory.
    pub private_size: usize,
    /// Whether it needs more scratch memory than that, for recursion or indirect calls.
    pub uses_dynamic_stack: bool,
    /// The most work-items in a group.
    pub max_work_items: usize,
    /// Each work-item's vector registers.
    pub registers: usize,
}

/// One argument, which lies within its kernel's block.
#[derive(Clone, Debug)]
pub struct ArgMetadata {
    /// Its `.value_kind`, such as `by_value` or `hidden_block_count_x`.
    pub kind: String,
    /// Its place in the block.
    pub offset: usize,
    /// Its size.
    pub size: usize,
}

impl ArgMetadata {
    /// The parameter that a launch passes it as, unless it is hidden.
    pub fn parameter(&self) -> Option<Parameter> {
        match &*self.kind {
            "global_buffer" => Some(Parameter::Pointer),
            "by_value" => Some(Parameter::Value(Some(self.size))),
            kind if kind.starts_with("hidden_") => None,
            _ => Some(Parameter::Sized(self.size)),
        }
    }
}

/// The kernels of a code object. Any bytes may be given.
pub fn kernels(code_object: &[u8]) -> Result<Vec<KernelMetadata>> {
    read(code_object).ok_or_else(|| {
        Error::InvalidArgument(
            "the binary is not a whole AMD code object of version 3 or later; \
             have hipcc leave out the bundle, with `--genco --no-gpu-bundle-output`"
                .into(),
        )
    })
}

fn read(code_object: &[u8]) -> Option<Vec<KernelMetadata>> {
    let file = ElfBytes::<LittleEndian>::minimal_parse(code_object).ok()?;
    (file.ehdr.e_machine == EM_AMDGPU).then_some(())?;
    let sections = file.section_headers()?.iter();
    let notes = sections
        .filter(|section| section.sh_type == SHT_NOTE)
        .filter_map(|section| file.section_data_as_notes(&section).ok());
    let mut found = None;
    // Linking several objects may leave a note for each.
    for note in notes.flatten() {
        if let Note::Unknown(mut note) = note
            && note.n_type == NT_AMDGPU_METADATA
        {
            let root = rmpv::decode::read_value(&mut note.desc).ok()?;
            let kernels: &mut Vec<_> = found.get_or_insert_default();
            for map in root["amdhsa.kernels"].as_array()? {
                kernels.push(kernel(map)?);
            }
        }
    }
    found
}

fn number(map: &Value, key: &str) -> Option<usize> {
    Some(u32::try_from(map[key].as_u64()?).ok()? as usize)
}

fn kernel(map: &Value) -> Option<KernelMetadata> {
    let kernarg_size = number(map, ".kernarg_segment_size")?;
    let arg = |map: &Value| {
        let (offset, size) = (number(map, ".offset")?, number(map, ".size")?);
        let kind = map[".value_kind"].as_str()?.into();
        (offset.checked_add(size)? <= kernarg_size).then_some(ArgMetadata { kind, offset, size })
    };
    let args = map[".args"].as_array().into_iter().flatten();
    Some(KernelMetadata {
        name: map[".name"].as_str()?.into(),
        symbol: map[".symbol"].as_str()?.into(),
        args: args.map(arg).collect::<Option<_>>()?,
        kernarg_size,
        kernarg_align: number(map, ".kernarg_segment_align")?,
        group_size: number(map, ".group_segment_fixed_size")?,
        private_size: number(map, ".private_segment_fixed_size")?,
        uses_dynamic_stack: map[".uses_dynamic_stack"].as_bool() == Some(true),
        max_work_items: number(map, ".max_flat_workgroup_size")?,
        registers: number(map, ".vgpr_count")?,
    })
}
