//! The signals that reload and stop the server. Outside Unix, Ctrl-C stops it and none reloads.

pub use platform::{Hangups, listen};

#[cfg(unix)]
mod platform {
    use tokio::signal::unix::{Signal, SignalKind, signal};

    pub struct Hangups(Signal);
    pub struct Stops(Signal, Signal);

    pub fn listen() -> std::io::Result<(Hangups, Stops)> {
        let stops = Stops(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        Ok((Hangups(signal(SignalKind::hangup())?), stops))
    }

    impl Hangups {
        pub async fn next(&mut self) {
            self.0.recv().await;
        }
    }

    impl Stops {
        pub async fn next(&mut self) {
            tokio::select! {
                _ = self.0.recv() => {}
                _ = self.1.recv() => {}
            }
        }
    }
}

#[cfg(not(unix))]
mod platform {
    pub struct Hangups;
    pub struct Stops;

    pub fn listen() -> std::io::Result<(Hangups, Stops)> {
        Ok((Hangups, Stops))
    }

    impl Hangups {
        pub async fn next(&mut self) {
            std::future::pending().await
        }
    }

    impl Stops {
        pub async fn next(&mut self) {
            if tokio::signal::ctrl_c().await.is_err() {
                std::future::pending().await
            }
        }
    }
}
