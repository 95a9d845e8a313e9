//! The supervisor: it prepares a node, starts its cores, and walks them through stopping.
//!
//! Invariant: every core has answered its clients before any engine stops, and every engine has stopped before any
//! core ends.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use weirline_broker::Settings;
use weirline_io::{DirectoryLock, Mailbox, check_process, mailbox, spawn_core};
use weirline_record::CoreId;

use crate::config::Config;
use crate::cores::{Core, Order, Report, Shared};
use crate::reload::Watcher;
use crate::signals::{Request, on_signals};
use crate::systemd::{self, Pulses};
use crate::telemetry::Exporter;
use crate::tls::Credentials;
use crate::{Flags, NodeError, banner, logging, site, sockets};

/// How long each step of stopping may take, beyond the time that requests in flight are given.
const STEP_LIMIT: Duration = Duration::from_secs(30);

/// Runs a node until SIGTERM or SIGINT has drained it. SIGHUP reloads its settings.
///
/// After an error its cores may still be running, so the caller must end the process. That is safe at any moment:
/// nothing that was acknowledged depends on a clean stop.
pub fn serve(flags: &Flags) -> Result<(), NodeError> {
    let _log = logging::start(flags.log_format)?;
    let (sender, reports) = mpsc::channel();
    let signals = sender.clone();
    on_signals(move |request| drop(signals.send(Report::Signal(request))))?;
    let (shared, orders) = start(flags, sender)?;

    shared.pulses.report_to_systemd().map_err(NodeError::system("start the watchdog"))?;
    let mut ready = 0;
    loop {
        match reports.recv().expect("the shared state holds a sender") {
            Report::Ready => ready += 1,
            Report::Failed(error) => return Err(error),
            Report::Signal(Request::Stop(_)) => break,
            Report::Signal(Request::Reload) => {
                shared.watcher.reload();
                continue;
            }
            Report::Drained | Report::Stopped | Report::Exited => {
                return Err(NodeError::Abrupt("a core stopped serving without being told to".into()));
            }
        }
        if ready == orders.len() {
            banner::print_ready(&shared.settings, shared.config.admin_token_file.as_deref());
            systemd::ready();
        }
    }
    systemd::stopping();
    tracing::info!("draining; a second signal stops the node at once");
    let limit = STEP_LIMIT
        + Duration::from_millis(shared.config.http.drain_ms.max(shared.config.kafka.drain_ms).min(u32::MAX.into()));
    for order in [Order::Drain, Order::Stop, Order::Exit] {
        orders.iter().for_each(|core| core.send(order));
        await_cores(&reports, orders.len(), limit)?;
    }
    shared.exporter.iter().for_each(Exporter::flush);
    tracing::info!("stopped");
    Ok(())
}

fn start(flags: &Flags, reports: mpsc::Sender<Report>) -> Result<(Arc<Shared>, Vec<Mailbox<Order>>), NodeError> {
    let config = Config::load(flags)?;
    let configured = config.tls.as_ref().map(Credentials::from_files).transpose()?;
    let exporter = config.otlp.as_ref().map(|table| Exporter::start(table, config.broker.node)).transpose()?;
    check_process(config.cpus.len())?;
    let data_dirs = &config.broker.data_dirs;
    let locks = data_dirs.iter().map(|path| DirectoryLock::acquire(path)).collect::<Result<_, _>>()?;
    let credentials = configured.map_or_else(|| Credentials::self_signed(&data_dirs[0]), Ok)?;
    let (sockets, advertised) = sockets::bind(&config, credentials.pin())?;
    let ((_, descriptors), site) = (weirline_io::probe::hard_limits(), site::of(&data_dirs[0])?);
    let settings = Arc::new(Settings { advertised, descriptors: Some(descriptors), site, ..config.broker.clone() });
    let watcher = Watcher::start(flags, &config, &credentials, &settings.advertised)?;
    banner::log_start(&settings, config.pinned.then_some(&config.cpus));

    let (mailboxes, inboxes): (Vec<_>, Vec<_>) = sockets.iter().map(|_| mailbox()).unzip();
    let pulses = Pulses::new(sockets.len());
    let shared =
        Arc::new(Shared { config, settings, credentials, watcher, locks, mailboxes, exporter, reports, pulses });
    let mut all_orders = Vec::new();
    for (index, (sockets, jobs)) in sockets.into_iter().zip(inboxes).enumerate() {
        let (sender, orders) = mailbox();
        let core = Core { id: CoreId(index as u16), shared: shared.clone(), sockets, jobs, orders };
        spawn_core(format!("core-{index}"), shared.config.pinned.then(|| shared.config.cpus[index]), || core.run())
            .map_err(NodeError::system("start a core"))?;
        all_orders.push(sender);
    }
    Ok((shared, all_orders))
}

/// Waits until every core has carried out the last order.
fn await_cores(reports: &mpsc::Receiver<Report>, mut left: usize, limit: Duration) -> Result<(), NodeError> {
    let deadline = Instant::now() + limit;
    while left > 0 {
        match reports.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Report::Ready | Report::Signal(Request::Reload)) => {}
            Ok(Report::Drained | Report::Stopped | Report::Exited) => left -= 1,
            Ok(Report::Failed(error)) => return Err(error),
            Ok(Report::Signal(Request::Stop(_))) => return Err(abrupt("a second signal came")),
            Err(_) => return Err(abrupt(&format!("{left} cores were still busy after {} s", limit.as_secs()))),
        }
    }
    Ok(())
}

fn abrupt(cause: &str) -> NodeError {
    NodeError::Abrupt(format!("stopped without draining, because {cause}; nothing that was acknowledged is lost"))
}
