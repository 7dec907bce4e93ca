//! One short program of every operation, run again for each call of the driver that can fail in it.

use fastrand::Rng;

use super::worker::{FAILED, Worker};
use super::world::World;
use super::{Model, Program, Tally, actions};
use crate::check::{Checked, Stop, case};
use crate::proxy::{Failure, Plan, is_planned};
use crate::rig::{KIB, MIB, Rig};

/// The calls that `usm` also makes unasked: to learn of progress, to grow ahead of need or to make
/// room. Their failure need not come back as an error.
const UNASKED: [&str; 6] = [
    "record",
    "is_done",
    "allocate",
    "unmap",
    "unmap pages",
    "wait for a fence",
];

impl Model {
    /// Runs a short program over and over behind a proxy, failing every `stride`th call to the
    /// driver in turn: once, by a lack of memory, and by losing the device from there on.
    ///
    /// Each failure must come back as an error, or else make no difference. Every read that succeeds
    /// must be right, no memory may be reused or freed while work may be using it, and all of it
    /// must come back in the end. The tally's events count the calls that were failed, by name.
    pub fn fail_each_call(&self, seed: u64, stride: usize) -> Result<Tally, String> {
        let mut program = Program {
            threads: 1,
            largest: [300 * KIB, 3 * MIB][seed as usize % 2],
            has_kernels: self.has_kernels,
            is_proxied: true,
            ..Program::new(seed, &self.code.device)
        };
        program.quirks.is_steady = true;
        let mut tally = Tally::default();
        for failure in [Failure::Once, Failure::Refusal, Failure::Loss] {
            for at in (1..).step_by(stride) {
                let plan = Plan::new(failure, at);
                let failed = self
                    .in_rig(|rig| self.suffer(rig, &program, plan, &mut tally))
                    .map_err(|why| format!("seed {seed}, {failure:?} at call {at}: {why}"))?;
                let Some(call) = failed else { break };
                tally.note(call, 1);
            }
        }
        Ok(tally)
    }

    /// Returns the call that failed, unless the program ended first.
    fn suffer(
        &self,
        rig: &Rig,
        program: &Program,
        plan: Plan,
        tally: &mut Tally,
    ) -> Checked<Option<&'static str>> {
        let world = World::new(rig, self, program)?;
        let proxy = world.sites[0].proxy.clone();
        let proxy = proxy.ok_or_else(|| Stop::failed("the program has no proxy"))?;
        proxy.ledger(|ledger| ledger.plan = Some(plan));
        let mut worker = Worker::new(&world, Rng::with_seed(program.seed));
        let deck = actions::deck(3);
        let steps = deck.len();
        let ran = (worker.run(actions::opening(), 12))
            .and_then(|()| worker.run(deck, steps))
            .and_then(|()| worker.verify_all());
        let has_erred = worker.tally.events.contains_key(FAILED);
        tally.done.append(&mut worker.tally.done);
        drop(worker);
        let trimmed = proxy.trim();
        let has_erred = has_erred || trimmed.as_ref().is_err_and(is_planned);

        // The driver works again, so that all it has given can be seen to come back.
        let plan = proxy.ledger(|ledger| ledger.plan.take()).unwrap_or(plan);
        let call = plan.failed.unwrap_or("no call");
        case(format_args!("failing {call}"), || {
            ran?;
            let may_pass = plan.failure == Failure::Refusal || UNASKED.contains(&call);
            check!(
                has_erred || may_pass || !plan.has_erred,
                "no error came back"
            );
            if proxy.ledger(|ledger| ledger.is_unfenced) {
                // Nothing can tell when such a queue's work ends, so its memory must stay out of use.
                rig.abandon(&proxy)?;
                return Ok(());
            }
            let mut worker = Worker::new(&world, Rng::with_seed(0));
            let emptied = world.empty();
            worker.judge("trim", emptied)
        })?;
        Ok(plan.failed)
    }
}
