//! Each model holds, and fails once an ordering that it depends on is made `Relaxed`.

macro_rules! models {
    ($($model:ident, $preemptions:literal: $($fault:ident = $weakening:expr => $failure:literal),*;)+) => {$(
        mod $model {
            #[test]
            fn holds() {
                std::check(usm_loom::models::$model, $preemptions, None);
            }

            $(#[test]
            #[should_panic = $failure]
            fn $fault() {
                std::check(usm_loom::models::$model, $preemptions, Some($weakening));
            })*
        }
    )+};
}

models! {
    visitors_meet_an_owner, 2:
        needs_release = ("biased.rs", "store") => "Causality",
        needs_acquire = ("biased.rs", "load") => "Causality";
    a_visitor_meets_a_new_owner, 3:
        needs_release = ("biased.rs", "store") => "Causality";
    an_owner_has_an_heir, 2:;
    a_link_publishes, 3:
        needs_release = ("link.rs", "store") => "Causality",
        needs_acquire = ("link.rs", "load") => "Causality";
    the_inbox_loses_nothing, 3:
        needs_release = ("link.rs", "compare_exchange") => "Causality",
        needs_acquire = ("link.rs", "swap") => "Causality";
    no_use_is_forgotten, 2:;
    a_native_queue_wakes_its_sleepers, 2:
        needs_an_ordered_count = ("queue.rs", "fetch_add") => "Causality",
        needs_an_ordered_request = ("queue.rs", "store") => "deadlock",
        needs_acquire = ("queue.rs", "load") => "Causality";
}
