//! What the control leader does for the cluster: it keeps the control group's voters right, opens the cluster once its
//! seeds are in, and balances replicas and leaders.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use weirline_control::{Command, placement};
use weirline_core::Core;
use weirline_partition::{Replicas, successor};
use weirline_replica::Group;

const BALANCE_INTERVAL: Duration = Duration::from_millis(500);
/// While the cluster forms, each step waits for the one before.
const FORMING_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Controller {
    pub core: Rc<Core>,
    pub replicas: Rc<Replicas>,
    /// This node's replica of the control log.
    pub group: Group,
}

impl Controller {
    pub async fn run(self) {
        while !self.core.presence.is_leaving() {
            self.core.control_log.changed.until(|| self.group.is_ready_leader()).await;
            if let Some(command) = self.next_step()
                && let Err(problem) = self.core.control.propose(command).await
            {
                tracing::debug!("a step of the controller failed, and will be found again: {problem}");
            }
            let formed = self.core.view.state().is_formed();
            let wait = if formed { BALANCE_INTERVAL * self.replicas.slowdown_if_settled() } else { FORMING_INTERVAL };
            self.core.runtime.sleep(wait).await;
        }
    }

    fn next_step(&self) -> Option<Command> {
        let status = self.group.status();
        let (voters, learners) = {
            let state = self.core.view.state();
            state.cluster.as_ref()?;
            placement::metadata_members(&state, &status.voters)
        };
        let voters_right = BTreeSet::from_iter(&voters) == BTreeSet::from_iter(&status.voters);
        self.group.set_members(voters, learners);
        if !self.core.view.state().members.get(&self.core.address.node).is_some_and(|member| member.is_serving()) {
            self.hand_over();
        }

        let state = self.core.view.state();
        if !state.is_formed() {
            let seeds = &state.cluster.as_ref()?.seeds;
            let all_in = seeds.iter().all(|&seed| state.is_live(seed));
            return (all_in && voters_right).then_some(Command::Form);
        }
        if let Some(&node) = state.members.keys().find(|&&node| voters_right && state.can_forget(node)) {
            return Some(Command::Forget { node });
        }
        if let Some(version) = state.version_to_agree() {
            return Some(Command::AgreeVersion(version));
        }
        let moves = placement::moves(&state);
        (!moves.is_empty()).then_some(Command::Reassign(moves))
    }

    /// Passes the control leadership to a voter that is serving and caught up, if there is one.
    pub fn hand_over(&self) -> bool {
        let successor = successor(&self.core, &self.group.status(), &[]);
        successor.map(|successor| self.group.transfer_leader(successor)).is_some()
    }
}
