//! Shutdown on SIGTERM or Ctrl-C.

/// Completes at the first SIGTERM or Ctrl-C. A second signal exits the process immediately, with status 1.
///
/// `on_ready` is called once the signal handlers are installed.
pub async fn wait_for_shutdown_signal(on_ready: impl FnOnce()) {
    let first_signal = listen_for_signal();
    on_ready();
    first_signal.await;

    tokio::spawn(async {
        listen_for_signal().await;
        std::process::exit(1);
    });
}

/// Installs the handlers immediately, and returns a future that completes at the next signal.
#[cfg(unix)]
fn listen_for_signal() -> impl Future<Output = ()> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate()).expect("SIGTERM can always be handled");
    let mut interrupt = signal(SignalKind::interrupt()).expect("SIGINT can always be handled");
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Windows has no SIGTERM, and a supervisor sends Ctrl-Break instead.
#[cfg(windows)]
fn listen_for_signal() -> impl Future<Output = ()> {
    use tokio::signal::windows::{ctrl_break, ctrl_c};

    let mut terminate = ctrl_break().expect("Ctrl-Break can always be handled");
    let mut interrupt = ctrl_c().expect("Ctrl-C can always be handled");
    async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
