//! What runs on each core: its engine, its adapters and its end of the peer transport.
//!
//! A core takes each step towards stopping only on the supervisor's [`Order`], and reports when it has. It serves
//! other cores' jobs until the last order, since they may need it to finish their own requests.

use std::io;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::{OptionFuture, join4};
use weirline_broker::{Broker, Job, ObjectStore, Settings};
use weirline_io::{
    DirectoryLock, Inbox, Mailbox, Queue, QuicSettings, RealDisk, Shutdown, TcpListener, runtime, spawn, spawn_in,
};
use weirline_record::CoreId;
use weirline_services::Services;

use crate::NodeError;
use crate::config::Config;
use crate::links::RealDialer;
use crate::network::RealNetwork;
use crate::peer::{PeerSettings, Peers};
use crate::reload::Watcher;
use crate::sockets::Sockets;
use crate::systemd::Pulses;
use crate::tls::Credentials;

/// From the supervisor to a core, in this order.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// Stop accepting, and answer what is in flight.
    Drain,
    /// Hand over and close the logs.
    Stop,
    /// Take leave of the peers, and end.
    Exit,
}

/// What the supervisor hears. Each core sends each of its reports once.
pub(crate) enum Report {
    Ready,
    Drained,
    Stopped,
    Exited,
    Failed(NodeError),
    Signal(crate::signals::Request),
}

/// What all cores share.
pub(crate) struct Shared {
    pub config: Config,
    pub settings: Arc<Settings>,
    pub credentials: Credentials,
    pub watcher: Watcher,
    /// Of each data directory.
    pub locks: Vec<DirectoryLock>,
    pub mailboxes: Vec<Mailbox<Job>>,
    pub exporter: Option<crate::telemetry::Exporter>,
    pub reports: mpsc::Sender<Report>,
    pub pulses: Pulses,
}

impl Shared {
    fn report(&self, report: Report) {
        // Nobody listens only if the process is ending anyway.
        let _ = self.reports.send(report);
    }

    fn quic(&self, core: CoreId) -> QuicSettings {
        let secret = self.credentials.secret(&format!("clients {} {core}", self.settings.node));
        QuicSettings { mtu: self.config.network.mtu, reset_secret: Some(secret), ..QuicSettings::default() }
    }

    fn peer_settings(&self, core: CoreId) -> PeerSettings {
        PeerSettings {
            timeout: Duration::from_millis(self.config.network.peer_timeout_ms.into()),
            queue_bytes: self.config.network.peer_queue_bytes,
            identity: self.credentials.secret(&format!("peers {} {core}", self.settings.node)),
            server: self.credentials.peer_server().into(),
            client: self.credentials.peer_client().into(),
        }
    }
}

pub(crate) struct Core {
    pub id: CoreId,
    pub shared: Arc<Shared>,
    pub sockets: Sockets,
    pub jobs: Inbox<Job>,
    pub orders: Inbox<Order>,
}

impl Core {
    pub(crate) async fn run(self) {
        let shared = self.shared.clone();
        shared.report(match self.serve().await {
            Ok(()) => Report::Exited,
            Err(cause) => Report::Failed(NodeError::System { action: "start a core", cause }),
        });
    }

    async fn serve(self) -> io::Result<()> {
        let Core { id, shared, sockets, jobs, mut orders } = self;
        shared.pulses.beat_on(id);
        let peers = sockets.peer.map(|socket| Peers::new(socket, shared.peer_settings(id))).transpose()?;
        let network = Rc::new(RealNetwork { cores: shared.mailboxes.clone(), peers: peers.clone() });
        let disk = Rc::new(RealDisk::new(shared.locks.first())?);
        let archive = shared.config.archive.clone().map(|store| Rc::new(store) as Rc<dyn ObjectStore>);
        let broker = Broker::new(shared.settings.clone(), id, runtime(), disk, network, archive);
        if let Some(peers) = &peers {
            let broker = broker.clone();
            peers.listen(move |frame| broker.receive_frame(frame));
        }
        shared.watcher.feed(&broker);
        crate::telemetry::start(&broker, id, shared.exporter.as_ref());
        start_broker(&shared, &broker, jobs);
        let shutdown = Shutdown::new();
        start_adapters(&shared, id, &broker, (sockets.http, sockets.quic, sockets.kafka), &shutdown)?;

        loop {
            match orders.receive().await {
                Some(Order::Drain) => shutdown.trigger(),
                Some(Order::Stop) => {
                    let broker = broker.clone();
                    spawn(async move { broker.shut_down().await });
                }
                Some(Order::Exit) | None => break,
            }
        }
        if let Some(peers) = peers {
            peers.close().await;
        }
        Ok(())
    }
}

fn start_broker(shared: &Arc<Shared>, broker: &Broker, mut jobs: Inbox<Job>) {
    // Heartbeats between cores come this way too, so it must not wait behind the data queue.
    let working = broker.clone();
    spawn_in(Queue::Consensus, async move {
        while let Some(job) = jobs.receive().await {
            working.run_job(job);
        }
    });
    let (running, reporter) = (broker.clone(), shared.clone());
    spawn_in(Queue::Consensus, async move {
        reporter.report(running.run().await.map_or_else(|error| Report::Failed(error.into()), |()| Report::Stopped));
    });
    let (starting, reporter) = (broker.clone(), shared.clone());
    spawn(async move {
        starting.ready().await;
        reporter.report(Report::Ready);
    });
}

/// The A2A adapter, as the HTTP adapter calls it.
fn agents_mount(broker: &Broker, services: &Services, config: &Config, shutdown: &Shutdown) -> weirline_http::Mount {
    let keep_alive = Duration::from_millis(config.http.keep_alive_ms.clamp(1, u32::MAX.into()));
    let gateway = weirline_a2a::Gateway::new(broker.clone(), services.agents.clone(), keep_alive, shutdown.wait());
    Rc::new(move |context, agent, request| {
        let gateway = gateway.clone();
        Box::pin(async move { gateway.answer(&context, &agent, &request).await })
    })
}

fn start_adapters(
    shared: &Arc<Shared>,
    id: CoreId,
    broker: &Broker,
    (tcp, udp, kafka): (std::net::TcpListener, std::net::UdpSocket, Option<std::net::TcpListener>),
    shutdown: &Shutdown,
) -> io::Result<()> {
    let Shared { config, credentials, .. } = &**shared;
    let tls = config.tls.as_ref().map(|_| {
        let mut tls = credentials.server(b"h2");
        tls.alpn_protocols.push(b"http/1.1".into());
        Arc::new(tls)
    });
    let services = Services::start(broker);
    let links = services.links.clone();
    spawn(links.clone().follow(Rc::new(RealDialer { mtu: config.network.mtu }), shutdown.wait()));
    let kafka = OptionFuture::from(kafka.map(TcpListener::new).transpose()?.map(|listener| {
        // Kafka has no name in ALPN.
        let tls = config.tls.as_ref().map(|_| {
            let mut tls = credentials.server(b"");
            tls.alpn_protocols.clear();
            Arc::new(tls)
        });
        weirline_kafka::serve(broker.clone(), services.clone(), listener, tls, shutdown.clone(), config.kafka.clone())
    }));
    let (listener, agents) = (TcpListener::new(tcp)?, agents_mount(broker, &services, config, shutdown));
    let http =
        weirline_http::serve(broker.clone(), services, listener, tls, shutdown.clone(), config.http.clone(), agents);

    let transport = shared.quic(id);
    let server = config.quic.server_config(&transport, credentials.server(weirline_quic::ALPN))?;
    let endpoint = transport.endpoint(udp, Some(server))?;
    let quic = weirline_quic::serve(broker.clone(), links, endpoint, shutdown.clone(), config.quic);

    let client = Box::new(weirline_http::WebhookClient::new(config.webhook_authorities.clone()));
    let webhooks = weirline_webhooks::serve(broker.clone(), client, config.webhooks.clone(), shutdown.wait());

    let reporter = shared.clone();
    spawn(async move {
        join4(http, quic, kafka, webhooks).await;
        reporter.report(Report::Drained);
    });
    Ok(())
}
