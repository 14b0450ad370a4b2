//! The gRPC service, and who may call what.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use lockstep_proto::wire::coordinator_server::{Coordinator, CoordinatorServer};
use lockstep_proto::{
    CHUNK_BYTES, FRAME_BYTES, MESSAGE_BYTES, PING_INTERVAL, PING_TIMEOUT, Token, WINDOW_BYTES, wire,
};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tonic::transport::server::Connected;
use tonic::transport::{Identity, Server, ServerTlsConfig};
use tonic::{Code, Request, Response, Status, Streaming};

use super::connections::{Caller, Connection, LimitedListener};
use super::control::control;
use super::service::JobService;
use super::submit::{Busy, submit};
use crate::runtime::handle::{Handle, Stopping};
use crate::runtime::session::Sessions;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const STREAMS_PER_CONNECTION: u32 = 32;
/// The share of the process's file descriptors for callers with the token. A worker on this host
/// takes a second one, and for each worker a job may be open, which takes one or two more.
const TRUSTED_SIXTEENTHS: usize = 3;

type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) struct Service {
    /// Only a coordinator with a state folder takes jobs.
    pub jobs: Option<Arc<JobService>>,
    pub handle: Handle,
    pub sessions: Sessions,
    pub token: watch::Receiver<Token>,
    pub is_status_public: bool,
}

pub(crate) async fn serve(
    listener: TcpListener,
    identity: Identity,
    service: Service,
) -> Result<()> {
    let handle = service.handle.clone();
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<CoordinatorServer<Service>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(wire::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let router = Server::builder()
        .tls_config(ServerTlsConfig::new().identity(identity).timeout(HANDSHAKE_TIMEOUT))?
        .initial_stream_window_size(WINDOW_BYTES)
        .initial_connection_window_size(WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT))
        .add_service(CoordinatorServer::new(service).max_decoding_message_size(MESSAGE_BYTES))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?);
    let listener = LimitedListener::new(listener, TRUSTED_SIXTEENTHS)?;
    let connections = stream::unfold(listener, async |mut listener| {
        Some((std::io::Result::Ok(listener.accept().await), listener))
    });
    handle.spawn(router.serve_with_incoming(connections));
    Ok(())
}

impl Connected for Connection {
    type ConnectInfo = Caller;

    fn connect_info(&self) -> Caller {
        self.caller.clone()
    }
}

impl Service {
    /// Checks the token, for a call about jobs.
    fn jobs<T>(&self, request: &Request<T>) -> Result<Arc<JobService>, Status> {
        drop(self.authorize(request)?);
        self.jobs.clone().ok_or_else(|| Status::unimplemented("this coordinator takes no jobs"))
    }

    /// Checks the token, and returns a future that completes when it is revoked.
    fn authorize<T>(
        &self,
        request: &Request<T>,
    ) -> Result<impl Future<Output = ()> + Send + use<T>, Status> {
        let mut token = self.token.clone();
        let given = request.metadata().get("authorization").map(|value| value.as_bytes());
        let has_token = token.borrow_and_update().admits(given);
        request.extensions().get::<Caller>().inspect(|caller| caller.record_request(has_token));
        if !has_token {
            let problem =
                if given.is_some() { "the token is wrong or revoked" } else { "a token is needed" };
            return Err(Status::unauthenticated(format!(
                "{problem}; set LOCKSTEP_TOKEN to what `lockstep token` prints at the coordinator"
            )));
        }
        Ok(async move {
            // Without a sender, the token is not stored and can never be rotated.
            if token.changed().await.is_err() {
                std::future::pending().await
            }
        })
    }
}

#[tonic::async_trait]
impl Coordinator for Service {
    type WorkStream = Replies<wire::Order>;
    type FetchShardStream = Replies<wire::Samples>;
    type FetchFileStream = Replies<wire::Piece>;

    async fn work(
        &self,
        request: Request<Streaming<wire::Report>>,
    ) -> Result<Response<Self::WorkStream>, Status> {
        let revoked = self.authorize(&request)?;
        self.sessions.open(request.into_inner(), revoked).await.map(Response::new)
    }

    async fn fetch_shard(
        &self,
        request: Request<wire::ShardRequest>,
    ) -> Result<Response<Self::FetchShardStream>, Status> {
        let revoked = self.authorize(&request)?;
        let wire::ShardRequest { job: id, shard } = request.into_inner();
        let job = self.handle.call(move |cluster, _| Some(cluster.open_job(&id)?.0.clone())).await;
        let Some(job) = job.map_err(refuse)?.filter(|job| shard < job.plan.shards()) else {
            return Err(Status::not_found("there is no such job or shard"));
        };
        let samples = job.plan.shard_samples(shard);
        let per_piece = CHUNK_BYTES / job.plan.shape.pixels() + 1;
        let pieces = stream::iter((0..samples).step_by(per_piece)).then(move |first| {
            let data = job.shard(shard, first..samples.min(first + per_piece)).to_bytes().into();
            async move {
                // Yielding lets the messages of a running step go out between the pieces.
                tokio::task::yield_now().await;
                Ok(wire::Samples { data })
            }
        });
        Ok(Response::new(pieces.take_until(revoked).boxed()))
    }

    async fn get_status(
        &self,
        request: Request<wire::StatusRequest>,
    ) -> Result<Response<wire::Status>, Status> {
        if let Some(refusal) = self.authorize(&request).err().filter(|_| !self.is_status_public) {
            return Err(refusal);
        }
        answer(self.handle.status().await)
    }

    async fn submit(
        &self,
        request: Request<Streaming<wire::Upload>>,
    ) -> Result<Response<wire::Receipt>, Status> {
        let jobs = self.jobs(&request)?;
        answer(run_detached(async move { submit(&jobs, request.into_inner()).await }).await)
    }

    async fn control(
        &self,
        request: Request<wire::ControlRequest>,
    ) -> Result<Response<wire::ControlReply>, Status> {
        let (jobs, request) = (self.jobs(&request)?, request.into_inner());
        let change = async move { control(&jobs, request.verb(), request.jobs).await };
        answer(run_detached(change).await.map(|jobs| wire::ControlReply { jobs }))
    }

    async fn get_epochs(
        &self,
        request: Request<wire::EpochsRequest>,
    ) -> Result<Response<wire::Epochs>, Status> {
        let (jobs, request) = (self.jobs(&request)?, request.into_inner());
        answer(jobs.epochs(request.job, request.after).await.map(|epochs| wire::Epochs { epochs }))
    }

    async fn fetch_file(
        &self,
        request: Request<wire::FileRequest>,
    ) -> Result<Response<Self::FetchFileStream>, Status> {
        let (jobs, request) = (self.jobs(&request)?, request.into_inner());
        let pieces = jobs.result(&request.job, request.name).await.map_err(refuse)?;
        let pieces = pieces.map_ok(|data| wire::Piece { data });
        Ok(Response::new(pieces.map_err(|error| refuse(error.into())).boxed()))
    }
}

/// Runs a change in a task of its own, so that a caller that hangs up cannot leave it half made.
async fn run_detached<T: Send + 'static>(
    change: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(change).await?
}

fn answer<T>(result: Result<T>) -> Result<Response<T>, Status> {
    result.map(Response::new).map_err(refuse)
}

fn refuse(error: anyhow::Error) -> Status {
    let code = if error.is::<Stopping>() {
        Code::Unavailable
    } else if error.is::<Busy>() {
        Code::Aborted
    } else {
        Code::FailedPrecondition
    };
    Status::new(code, format!("{error:#}"))
}
