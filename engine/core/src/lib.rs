//! What every part of the engine needs on its core: the control state, the node's presence, its peers and the leaders.
//!
//! A part is handed the [`Core`], and nothing here calls a part except through a handler or a hook that it registered.

#![forbid(unsafe_code)]

mod control;
mod leaders;
mod metrics;
mod network;
mod outbox;
mod peers;
mod pieces;
mod presence;
mod problem;
mod proposals;
mod settings;
mod view;
mod watch;

use std::rc::Rc;

use weirline_record::{Address, CoreId};
use weirline_replica::GroupManager;
use weirline_runtime::{Cores, Runtime};
use weirline_store::Disk;

pub use self::control::{Control, ControlLog, keep_reserve};
pub use self::leaders::{Leaders, Retry};
pub use self::metrics::{Counter, Family, Histogram, Report, tenant_name};
pub use self::network::{Lane, Network, base_url, core_endpoint};
pub use self::outbox::{MAX_FRAME_BYTES, Outbox};
pub use self::peers::{Peers, Probe, Probed, Request, recode_frame};
pub use self::pieces::{FrameDecoder, FrameTooLarge, Pieces, as_received, cut_into_pieces};
pub use self::presence::{Phase, Presence};
pub use self::problem::{Code, Problem, Redirect, StartError, unexpected};
pub use self::proposals::Proposals;
pub use self::settings::{Settings, Timing};
pub use self::view::{Change, View};
pub use self::watch::GroupWatch;

/// The core that hosts a node's replica of the control log and speaks for the node.
pub const FIRST_CORE: CoreId = CoreId(0);

/// The handles of one core.
pub struct Core {
    pub address: Address,
    pub settings: Rc<Settings>,
    pub runtime: Rc<dyn Runtime>,
    pub disk: Rc<dyn Disk>,
    pub cores: Rc<Cores>,
    pub group_manager: Rc<GroupManager>,
    pub view: Rc<View>,
    pub presence: Rc<Presence>,
    pub peers: Rc<Peers>,
    pub leaders: Rc<Leaders>,
    pub control: Rc<Control>,
    pub control_log: Rc<ControlLog>,
}

impl Core {
    pub fn new(
        settings: Settings,
        core: CoreId,
        runtime: Rc<dyn Runtime>,
        disk: Rc<dyn Disk>,
        network: Rc<dyn Network>,
    ) -> Rc<Core> {
        let (address, settings, mail) = (Address { node: settings.node, core }, Rc::new(settings), network.clone());
        let cores =
            Cores::new(core.0, settings.cores, runtime.clone(), move |to, job| mail.send_local(CoreId(to), job));
        let view = View::new(&cores);
        let presence = Presence::new(&settings, &runtime, &view);
        let peers = Peers::new(address, &settings, &runtime, network, &cores, &view, &presence);
        let (group_manager, leaders) =
            (peers.group_manager().clone(), Leaders::new(&settings, &runtime, &cores, &view, &peers));
        let control = Control::new(&settings, &runtime, &view, &presence, &leaders);
        let control_log = ControlLog::new(&settings, &runtime, &disk, &view, &presence, &peers, &leaders);
        Rc::new(Core {
            address,
            settings,
            runtime,
            disk,
            cores,
            group_manager,
            view,
            presence,
            peers,
            leaders,
            control,
            control_log,
        })
    }
}
