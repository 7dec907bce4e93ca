//! Misuse that must not compile.
//!
//! Stable rustdoc does not check error codes, so each case has a twin that must compile, and
//! differs only in the mistake.

macro_rules! misuse {
    ($($name:ident: $code:literal, wrong { $($wrong:tt)* } right { $($right:tt)* })+) => {$(
        #[doc = concat!("```compile_fail,", $code, "\n", program!($($wrong)*), "\n```")]
        #[doc = concat!("```\n", program!($($right)*), "\n```")]
        mod $name {}
    )+};
}

macro_rules! program {
    ($($body:tt)*) => {
        stringify!(
            use usm::*;
            fn case(
                queue: Queue,
                mut host: HostBuffer<u32>,
                mut device: DeviceBuffer<u32>,
                mut shared: SharedBuffer<u32>,
            ) -> Result<()> {
                $($body)*
                Ok(())
            }
        )
    };
}

misuse! {
    the_cpu_touches_device_memory: "E0599",
    wrong { device.host()?; }
    right { shared.host()?; }

    the_cpu_touches_memory_of_any_kind: "E0599",
    wrong { AnyBuffer::from(host).host_mut()?; }
    right { HostBuffer::try_from(AnyBuffer::from(host))?.host_mut()?; }

    work_writes_under_a_slice: "E0502",
    wrong { let values = host.host()?; queue.fill(&mut host, 1)?; values.len(); }
    right { let values = host.host()?; values.len(); queue.fill(&mut host, 1)?; }

    work_reads_under_a_mutable_slice: "E0502",
    wrong { let values = host.host_mut()?; queue.copy(&host, &mut device)?; values[0] = 1; }
    right { let values = host.host_mut()?; values[0] = 1; queue.copy(&host, &mut device)?; }

    a_slice_outlives_its_buffer: "E0505",
    wrong { let values = host.span(1..)?.host()?; drop(host); values.len(); }
    right { let values = host.span(1..)?.host()?; values.len(); drop(host); }

    work_uses_a_span_that_has_a_mutable_slice: "E0502",
    wrong { let mut s = host.span_mut(..)?; let v = s.host_mut()?; queue.to_vec(&s)?; v[0] = 1; }
    right { let mut s = host.span_mut(..)?; let v = s.host_mut()?; v[0] = 1; queue.to_vec(&s)?; }

    a_copy_may_overlap: "E0502",
    wrong { queue.copy(device.span(..2)?, device.span_mut(1..3)?)?; }
    right { queue.copy(device.span(..2)?, shared.span_mut(1..3)?)?; }

    a_shared_borrow_is_written: "E0277",
    wrong { queue.fill(&device, 1)?; }
    right { queue.fill(&mut device, 1)?; }

    a_copy_changes_type: "E0277",
    wrong { queue.copy(&host, &mut device.cast::<f32>()?)?; }
    right { queue.copy(&host, &mut device.cast::<u32>()?)?; }

    a_type_has_invalid_bit_patterns: "E0277",
    wrong { let _: HostBuffer<bool> = queue.alloc(1)?; }
    right { let _: HostBuffer<u8> = queue.alloc(1)?; }

    memory_that_cannot_move_is_prefetched: "E0277",
    wrong { queue.prefetch(&device, Location::Host)?; }
    right { queue.prefetch(&shared, Location::Host)?; }

    safe_code_borrows_the_drivers_queue: "E0133",
    wrong { queue.external(&[], |_| ())?; }
    right { unsafe { queue.external(&[], |_| ()) }?; }

    a_loan_outlives_its_closure: "E0521",
    wrong { let mut kept = None; unsafe { queue.external(&[], |lent| kept = Some(lent)) }?; }
    right { let mut kept = None; unsafe { queue.external(&[], |_| kept = Some(())) }?; }
}

/// What may cross threads.
///
/// ```
/// fn crosses_threads<T: Send + Sync>() {}
/// crosses_threads::<(usm::Device, usm::Queue, usm::Mark, usm::Error, usm::Stall)>();
/// crosses_threads::<(usm::AnyBuffer<u8>, usm::SpanMut<'_, u8, usm::kind::Host>)>();
/// ```
mod threads {}
