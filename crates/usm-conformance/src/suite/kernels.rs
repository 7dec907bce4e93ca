//! Kernels compile and load, and get the grid and the arguments that they are launched with.

use usm::{CachePreference, DeviceBuffer, Error, Grid, Indirect, Kind, Module, Parameter};

use crate::check::{Checked, Stop, case, refused, same};
use crate::rig::{Rig, alloc, holding};

tests! {
    a_compile_error_names_the_users_line,
    a_module_describes_its_kernels,
    bad_launches_are_refused,
    what_is_no_binary_is_an_error,
    a_binary_runs_like_its_source [Kernels],
    values_of_any_size_arrive [Kernels],
    grids_have_up_to_three_axes [Kernels],
    local_memory_is_as_large_as_asked [Kernels],
    stored_pointers_are_followed [Kernels],
}

pub(super) fn module(rig: &Rig) -> Checked<Module> {
    Ok(rig.compile(include_str!("kernels.c"))??)
}

fn a_compile_error_names_the_users_line(rig: &Rig) -> Checked {
    match rig.compile("\n\nUSM_KERNEL void f() { misspelt = 1; }")? {
        Err(Error::Compile(log)) => {
            let has_line = log.contains("source:3:") || log.contains("source(3)");
            check!(has_line && log.contains("misspelt"), "the log is {log:?}");
        }
        other => return Err(Stop::failed(format!("got {other:?}"))),
    }
    refused(rig.device.compile("\0"), "NUL")
}

fn a_module_describes_its_kernels(rig: &Rig) -> Checked {
    let module = module(rig)?;
    refused(module.kernel("ad"), "no kernel named \"ad\"")?;
    refused(module.kernel("add\0"), "no kernel named")?;
    let (add, reverse) = (module.kernel("add")?, module.kernel("reverse")?);
    check_eq!((add.name(), add.device()), ("add", rig.device.clone()));
    let info = add.info();
    check!(info.max_group_size >= 64 && info.max_dynamic_local_bytes >= 16 << 10);
    check!(info.parameters.as_ref().is_none_or(|all| all.len() == 3));
    check!(reverse.info().local_bytes >= info.local_bytes + 256);
    for cache in [CachePreference::Local, CachePreference::Cache] {
        reverse.prefer(cache)?;
    }
    Ok(())
}

fn bad_launches_are_refused(rig: &Rig) -> Checked {
    let (add, queue) = (module(rig)?.kernel("add")?, rig.device.queue()?);
    let x: DeviceBuffer<u32> = queue.alloc(1)?;
    let mut y: DeviceBuffer<u32> = queue.alloc(1)?;
    let (info, one) = (add.info(), Grid::new(1, 1));
    let too_much_local = one.with_local_bytes(info.max_dynamic_local_bytes + 1);
    let parameters = info.parameters.as_deref().unwrap_or_default();
    // SAFETY: each launch is refused or empty.
    unsafe {
        for (grid, cause) in [
            (Grid::new(1, 0), "must have from 1"),
            (Grid::covering(1, 0), "must have from 1"),
            (Grid::new(1, info.max_group_size + 1), "must have from 1"),
            (Grid::new([1; 3], [usize::MAX; 3]), "must have from 1"),
            (Grid::new(usize::MAX, 2), "groups exceed"),
            (too_much_local, "local memory"),
        ] {
            refused(queue.launch(&add, grid, (&x, &mut y, 1_u32)), cause)?;
        }
        queue.launch(&add, Grid::covering(0, 64), (&x, &mut y, 1_u32))?;
        if !parameters.is_empty() {
            let (few, many) = ("takes 3 arguments, not 2", "takes 3 arguments, not 4");
            refused(queue.launch(&add, one, (&x, &mut y)), few)?;
            refused(queue.launch(&add, one, (&x, &mut y, 1_u32, 1_u32)), many)?;
        }
        if parameters
            .first()
            .is_some_and(|it| *it != Parameter::Unknown)
        {
            refused(queue.launch(&add, one, (1_u8, &mut y, 1_u32)), "argument 0")?;
            refused(queue.launch(&add, one, (&x, &mut y, &x)), "argument 2")?;
        }
        if matches!(
            parameters,
            [.., Parameter::Value(Some(_)) | Parameter::Sized(_)]
        ) {
            refused(queue.launch(&add, one, (&x, &mut y, 1_u64)), "argument 2")?;
        }
        let elsewhere = usm::Device::select("native")?.queue()?;
        refused(elsewhere.launch(&add, one, ()), "was loaded on")
    }
}

fn what_is_no_binary_is_an_error(rig: &Rig) -> Checked {
    // SAFETY: these start like no binary, so no driver looks for offsets in them.
    unsafe {
        refused(rig.device.load(&[]), "empty")?;
        check!(rig.device.load(&b"no binary ".repeat(100)).is_err());
    }
    Ok(())
}

fn a_binary_runs_like_its_source(rig: &Rig) -> Checked {
    let binary = module(rig)?.binary()?;
    // SAFETY: the compiler made it.
    let module = unsafe { rig.device.load(&binary) }?;
    drop(binary);
    let (add, reverse) = (module.kernel("add")?, module.kernel("reverse")?);
    let queue = rig.device.queue()?;
    let x: DeviceBuffer<u32> = queue.alloc_from(&[1, 2])?;
    let (mut y, grid): (DeviceBuffer<u32>, _) = (queue.alloc(2)?, Grid::new(1, 2));
    // SAFETY: there is a value, and a word of local memory, for each work-item.
    unsafe {
        queue.launch(&add, grid, (&x, &mut y, 10_u32))?;
        queue.launch(&reverse, grid.with_local_bytes(8), (&mut y, 2_u32))?;
    }
    same(&queue.to_vec(&y)?, &[12, 11])
}

fn values_of_any_size_arrive(rig: &Rig) -> Checked {
    let (module, queue) = (module(rig)?, rig.device.queue()?);
    let (values, one) = (module.kernel("values")?, Grid::new(1, 1));
    let empty: DeviceBuffer<u8> = queue.alloc(0)?;
    let mut out: DeviceBuffer<u64> = queue.alloc_zeroed(12)?;
    let (big, triple) = (u64::MAX - 1, [1_u32, 2, 3]);
    // SAFETY: these are the kernels' parameters, and each span has six values.
    unsafe {
        queue.launch(&module.kernel("nothing")?, one, ())?;
        let first = out.span_mut(..6)?;
        queue.launch(
            &values,
            one,
            (7_u8, big, -9_i16, triple, 2.5_f32, &empty, first),
        )?;
        let second = out.span_mut(6..)?;
        let list: &[&dyn usm::Argument] =
            &[&8_u8, &big, &-9_i16, &triple, &2.5_f32, &0_usize, &second];
        queue.launch(&values, one, list)?;
    }
    let expected = [[7, big, 9, 321, 5, 1], [8, big, 9, 321, 5, 1]];
    same(&queue.to_vec(&out)?, expected.as_flattened())
}

fn grids_have_up_to_three_axes(rig: &Rig) -> Checked {
    let (places, queue) = (module(rig)?.kernel("places")?, rig.device.queue()?);
    let grids = [
        Grid::covering(20, 8),
        Grid::new([2, 3], [4, 5]),
        Grid::new([3, 2, 4], [2, 5, 3]),
    ];
    for grid in grids {
        let (items, size) = (grid.items(), grid.group_size());
        let digits = |at: usize| {
            let id = [
                at % items[0],
                at / items[0] % items[1],
                at / items[0] / items[1],
            ];
            let byte = |axis: usize| ((id[axis] / size[axis]) << 4) | (id[axis] % size[axis]);
            (byte(2) << 16 | byte(1) << 8 | byte(0)) as u32
        };
        let expected: Vec<_> = (0..items.iter().product()).map(digits).collect();
        let mut out: DeviceBuffer<u32> = queue.alloc_zeroed(expected.len())?;
        // SAFETY: there is a value for each work-item.
        unsafe { queue.launch(&places, grid, (&mut out,)) }?;
        case(format!("{grid:?}"), || {
            same(&queue.to_vec(&out)?, &expected)
        })?;
    }
    Ok(())
}

fn local_memory_is_as_large_as_asked(rig: &Rig) -> Checked {
    let (reverse, queue) = (module(rig)?.kernel("reverse")?, rig.device.queue()?);
    let mut expected: Vec<u32> = (0..640).collect();
    let mut x: DeviceBuffer<u32> = queue.alloc_from(&expected)?;
    // Drivers may pad the fixed array.
    let most = reverse.info().max_dynamic_local_bytes - 256;
    for words in [64, most / 4] {
        let grid = Grid::new(10, 64).with_local_bytes(4 * words);
        // SAFETY: there is a value for each work-item, and the local memory has that many words.
        unsafe { queue.launch(&reverse, grid, (&mut x, words as u32)) }?;
        expected.chunks_mut(64).for_each(<[_]>::reverse);
        case(format!("{words} words"), || {
            same(&queue.to_vec(&x)?, &expected)
        })?;
    }
    Ok(())
}

fn stored_pointers_are_followed(rig: &Rig) -> Checked {
    let (kernel, queue) = (
        module(rig)?.kernel("increment_through")?,
        rig.device.queue()?,
    );
    for kind in Kind::ALL {
        let mut first = holding(&queue, kind, &[10_u32, 20])?;
        let mut second = holding(&queue, Kind::Shared, &[30_u32])?;
        let targets = [first.as_ptr().wrapping_add(1), second.as_ptr()];
        let addresses = holding(&queue, Kind::Device, &targets.map(|it| it as u64))?;
        let arguments = (Indirect(&mut first), &addresses, Indirect(&mut second));
        // SAFETY: both addresses are in buffers that are declared as written.
        unsafe { queue.launch(&kernel, Grid::new(2, 1), arguments) }?;
        // Only the declarations make this other queue wait.
        let other = rig.device.queue()?;
        same(&other.to_vec(&second)?, &[31])?;
        same(&other.to_vec(&first)?, &[10, 21])?;
    }
    // What earlier launches declared has been freed by now.
    rig.device.trim()?;
    let mut own = alloc::<u64>(&queue, Kind::Device, 2)?;
    queue.upload(&[own.as_ptr().wrapping_add(1) as u64, 0], &mut own)?;
    // SAFETY: the address is in the argument itself.
    unsafe { queue.launch(&kernel, Grid::new(1, 1), (&mut own,)) }?;
    same(&queue.to_vec(own.span(1..)?)?, &[1])
}
