//! The accept loop, with its connection limit, timeouts and graceful shutdown.

use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use lowbit_formats::{Error, Result};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio_io_timeout::TimeoutWriter;

use crate::config::{CLIENT_TIMEOUT, ServerConfig};
use crate::connections::{ConnectionEntry, ConnectionTable, MAX_BUSY_COUNT};
use crate::error::ApiError;
use crate::models::ServedModels;
use crate::router::build_router;
use crate::state::ServerState;

/// The time that in-flight requests have to finish after shutdown begins.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(120);
/// The wait after a failure to accept a connection, if no idle connection can be closed to free resources.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// With the standard library's backlog of 128, a burst of connections makes other clients retransmit after a second.
const LISTEN_BACKLOG: i32 = 1024;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// The size of the thread pool for parsing, tokenization, grammar compilation and embedding.
const BLOCKING_THREAD_COUNT: usize = 4;

/// A bound socket. Binding is a separate step so that an address conflict is reported before any model loads.
pub struct Server {
    listener: TcpListener,
    config: ServerConfig,
}

impl Server {
    /// Validates `config` and binds its address and port.
    pub fn bind(config: ServerConfig) -> Result<Self> {
        config.validate()?;
        let address = SocketAddr::new(config.address, config.port);
        let listener = TcpListener::bind(address)
            .and_then(|listener| SockRef::from(&listener).listen(LISTEN_BACKLOG).map(|()| listener))
            .map_err(|error| Error::Runtime(format!("cannot listen on {address}: {error}")))?;
        Ok(Self { listener, config })
    }

    /// Returns the bound address, including the assigned port if the configured port was 0.
    pub fn get_local_address(&self) -> Result<SocketAddr> {
        self.listener.local_addr().map_err(convert_startup_error)
    }

    /// Serves `models` until `shutdown` completes, then waits for in-flight requests to finish.
    ///
    /// `shutdown` is typically [`wait_for_shutdown_signal`](crate::wait_for_shutdown_signal).
    pub fn run(self, models: ServedModels, shutdown: impl Future<Output = ()>) -> Result<()> {
        self.listener.set_nonblocking(true).map_err(convert_startup_error)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .max_blocking_threads(BLOCKING_THREAD_COUNT)
            .enable_all()
            .build()
            .map_err(convert_startup_error)?;

        let router = build_router(ServerState::new(models, self.config));
        let result = runtime.block_on(serve_connections(self.listener, router, shutdown));

        // Any blocking job that is still running has no client, so it is not awaited.
        runtime.shutdown_background();
        result
    }
}

async fn serve_connections(listener: TcpListener, router: Router, shutdown: impl Future<Output = ()>) -> Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener).map_err(convert_startup_error)?;
    let mut shutdown = std::pin::pin!(shutdown);
    let service = TowerToHyperService::new(router);
    let connection_table = ConnectionTable::default();
    let connections = GracefulShutdown::new();

    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT).max_buf_size(MAX_HEADER_BYTES);

    loop {
        let stream = tokio::select! {
            biased;
            () = &mut shutdown => break,
            stream = accept_connection(&listener, &connection_table) => stream,
        };

        // Nagle's algorithm would delay streamed tokens.
        if let Err(error) = stream.set_nodelay(true) {
            tracing::debug!(%error, "cannot set TCP_NODELAY");
        }
        let mut stream = TimeoutWriter::new(stream);
        stream.set_timeout(Some(CLIENT_TIMEOUT));

        let (entry, close_receiver) = connection_table.add_connection();
        let service = service.clone();
        let service = service_fn(move |request| serve_request(service.clone(), entry.clone(), request));
        let connection = connections.watch(http.serve_connection(TokioIo::new(Box::pin(stream)), service));
        tokio::spawn(async move {
            tokio::select! {
                result = connection => if let Err(error) = result {
                    tracing::debug!(%error, "connection closed with an error");
                },
                _ = close_receiver => tracing::debug!("closed an idle connection to accept a new one"),
            }
        });
    }

    drop(listener);
    tracing::info!("shutting down after in-flight requests finish");
    if tokio::time::timeout(SHUTDOWN_TIMEOUT, connections.shutdown()).await.is_err() {
        tracing::warn!(timeout = ?SHUTDOWN_TIMEOUT, "shutdown timed out; closing the remaining connections");
    }
    Ok(())
}

async fn accept_connection(listener: &tokio::net::TcpListener, connection_table: &ConnectionTable) -> TcpStream {
    loop {
        // This lets the task of a connection that has been told to close release its file descriptor.
        tokio::task::yield_now().await;
        match listener.accept().await {
            Ok((stream, _)) => return stream,
            Err(error) if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {
                tracing::debug!(%error, "a client disconnected before it was accepted");
            }
            // The usual cause is the limit on file descriptors.
            Err(error) if connection_table.close_oldest_idle_connection() => {
                tracing::debug!(%error, "cannot accept a connection; closing an idle one");
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

/// Passes `request` to `router`, and marks its connection as busy from the end of its body to the end of the response.
async fn serve_request(
    router: TowerToHyperService<Router>,
    entry: Arc<ConnectionEntry>,
    request: Request<Incoming>,
) -> Result<Response, Infallible> {
    let Some(guard) = entry.begin_request(!request.body().is_end_stream()) else {
        return Ok(ApiError::from(Error::Busy { queue_length: MAX_BUSY_COUNT }).into_response());
    };

    let end_of_body = stream::once(async move {
        entry.mark_busy();
        Ok(Bytes::new())
    });
    let request = request.map(|body| Body::from_stream(body.into_data_stream().chain(end_of_body)));
    let response = router.call(request).await?;

    // The closure owns the guard, and so drops it with the body.
    Ok(response.map(|body| {
        Body::new(body.map_err(move |error| {
            let _guard = &guard;
            error
        }))
    }))
}

fn convert_startup_error(error: std::io::Error) -> Error {
    Error::Runtime(format!("cannot start the server: {error}"))
}
