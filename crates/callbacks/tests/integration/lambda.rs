use std::sync::mpsc;

use fulmen_callbacks::LambdaCallback;

use crate::harness::*;

#[test]
fn closures_see_and_change_the_run() {
    let (sender, epochs) = mpsc::channel();
    let callback = LambdaCallback::new()
        .on_train_epoch_end(move |ctx| Ok(sender.send(ctx.progress().epoch())?))
        .on_before_optimizer_step(|_, gradients| {
            gradients.update(|_, gradient| gradient * 2.0);
            Ok(())
        });
    let fitted = bare(2).callback(callback).build().unwrap().fit(climb(&[]), data()).unwrap();
    assert_eq!(epochs.try_iter().collect::<Vec<_>>(), [0, 1]);
    assert_eq!(fitted.model.values(), [8.0, 8.0]);
}

#[test]
fn a_closures_error_names_its_hook() {
    let callback = LambdaCallback::new().on_fit_start(|_| anyhow::bail!("no"));
    let error = bare(1).callback(callback).build().unwrap().fit(climb(&[]), data()).err().unwrap();
    assert_eq!(error.to_string(), "LambdaCallback::on_fit_start failed: no");
}
