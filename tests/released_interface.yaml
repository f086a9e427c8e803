# What release 0.1.0 offered, as that release listed it. Never edit this.
commands:
  train: []
  prepare: []
  cache: [--to-pt]
  inspect: [--json, --count]
  plan: [--gpu-memory]
  eval: [--checkpoint]
  export: [--checkpoint, --to]
  compare: [--to]
  trim-vocab: [--to, --size, --keep]
  init: []
recipe:
  out: runs/default
  cache_dir: cache
  seed: 0
  model.name: null
  model.subfolder: null
  model.revision: null
  model.tokenizer: null
  model.quantize: null
  model.trust_remote_code: false
  model.config: null
  model.special_tokens: {}
  model.bpe_size: null
  model.lora: null
  model.lora.rank: 16
  model.lora.alpha: null
  model.lora.dropout: 0.0
  model.lora.targets: []
  model.vocab_map: null
  teacher.name: null
  teacher.subfolder: null
  teacher.revision: null
  teacher.tokenizer: null
  teacher.quantize: null
  teacher.trust_remote_code: false
  teacher.layers: [-1]
  teacher.precision: auto
  teacher.storage: bf16
  teacher.padding: none
  teacher.cache: null
  teacher.batch_size: null
  teacher.batch_tokens: null
  teacher.shard_size: null
  teacher.max_memory: null
  data.sources: []
  data.sources.name: null
  data.sources.split: null
  data.sources.revision: null
  data.sources.weight: null
  data.sources.columns: {}
  data.sources.filter: null
  data.sources.txt: auto
  data.max_len: 1024
  data.val_size: null
  data.seed: 0
  data.limit: null
  data.bad_records: error
  data.template: null
  data.negatives: []
  data.special_rate: 0.02
  data.probes: {}
  data.chat_template: null
  data.overlong: skip
  data.train_tokens: null
  data.val_tokens: null
  data.mix_by: tokens
  adapter.layers: []
  adapter.width: 2048
  adapter.dropout: 0.1
  adapter.attention_blocks: 0
  adapter.mse_weight: 1.0
  adapter.cosine_weight: 0.1
  adapter.ridge_tokens: 65536
  adapter.train_student: false
  adapter.student_lr_scale: 0.2
  adapter.cache_features: auto
  distill.data: chats
  distill.divergence: forward_kl
  distill.temperature: 1.0
  distill.ce_weight: 0.0
  train.steps: null
  train.epochs: null
  train.batch_tokens: 4096
  train.micro_batch_tokens: auto
  train.precision: auto
  train.loss_scale: 65536.0
  train.gradient_checkpointing: auto
  train.max_memory: null
  train.packing: true
  train.threads: auto
  train.deterministic: false
  train.eval_every: 100
  train.stop_at: null
  optim.name: adamw
  optim.lr: 0.001
  optim.betas: [0.9, 0.95]
  optim.eps: 1.0e-08
  optim.weight_decay: 0.01
  optim.clip: 1.0
  optim.schedule: wsd
  optim.warmup_steps: 10
  optim.decay_steps: null
  guard.spike_factor: null
  guard.max_skips: 10
  checkpoint.every: null
  checkpoint.minutes: 30.0
  checkpoint.keep: 2
  checkpoint.resume_from: null
  checkpoint.allow_changes: false
  log.every: 10
  log.probe_tokens: 128
  log.wandb.mode: auto
  log.wandb.project: stillhouse
  log.wandb.entity: null
  log.wandb.name: null
  log.wandb.group: null
  log.wandb.tags: []
names:
  TargetCache: [folder]
  TargetCache.corpus: [change]
  TargetCache.first_use: [marked]
  TargetCache.head: []
  TargetCache.to_pt: [folder]
  TrainMonitor: [log_every, ema_alpha, window, warmup_steps, csv_path]
  TrainMonitor.step: [loss, model, step]
  TrainMonitor.end_epoch: [epoch, step]
  TrainMonitor.summary: []
  TrainMonitor.get_metrics: []
  TrainMonitor.state_dict: []
  TrainMonitor.load_state_dict: [state]
  VocabMap: [path, tokenizer]
  VocabMap.encode: [ids]
  VocabMap.decode: [ids]
  VocabMap.remap_config: [config]
  VocabMap.pieces: [ids]
  load_encoder: [folder, device, dtype, trust_remote_code]
metrics:
  distill_hidden:
    log: [clipped, epoch, examples, grad_dead_pct, grad_mean, grad_norm, grad_std, layer/adapter.down/grad_dead_pct, layer/adapter.down/grad_norm,
      layer/adapter.down/update_ratio, layer/adapter.linear/grad_dead_pct, layer/adapter.linear/grad_norm, layer/adapter.linear/update_ratio,
      layer/adapter.up/grad_dead_pct, layer/adapter.up/grad_norm, layer/adapter.up/update_ratio, loss, loss_delta_pct,
      loss_ema, loss_scale, loss_window_pct, lr, rank0/compute_ms, rank0/grad_dead_pct, rank0/grad_mean, rank0/grad_norm,
      rank0/grad_std, rank0/loss, rank0/peak_memory_mib, rank0/tokens, skipped, step, step_ms, tokens, tokens_per_s, val/centred_cosine,
      val/cosine, val/first_cosine, val/first_error, val/loss, val/mean_predictor/centred_cosine, val/mean_predictor/cosine,
      val/mean_predictor/r2, val/mean_predictor/relative_error, val/r2, val/relative_error]
    summary: [finished, health.clipped, health.final_loss, health.grad_dead_pct_max, health.grad_dead_pct_mean, health.grad_norm_cv,
      health.grad_norm_max, health.grad_norm_mean, health.grad_norm_median, health.grad_norm_min, health.grad_norm_std,
      health.grad_norm_verdict, health.loss_cv, health.loss_ema, health.loss_verdict, health.skipped, health.start_loss,
      health.step_ms_mean, health.step_ms_p99, health.steps, health.tokens, health.tokens_per_s, step, steps, val.centred_cosine,
      val.cosine, val.first_cosine, val.first_error, val.loss, val.mean_predictor.centred_cosine, val.mean_predictor.cosine,
      val.mean_predictor.r2, val.mean_predictor.relative_error, val.r2, val.relative_error, val_at_start.centred_cosine,
      val_at_start.cosine, val_at_start.first_cosine, val_at_start.first_error, val_at_start.loss, val_at_start.mean_predictor.centred_cosine,
      val_at_start.mean_predictor.cosine, val_at_start.mean_predictor.r2, val_at_start.mean_predictor.relative_error,
      val_at_start.r2, val_at_start.relative_error]
    csv: step,loss,loss_ema,grad_norm,grad_mean,grad_std,grad_dead_pct,loss_delta_pct,step_ms,lr,tokens,examples,epoch,tokens_per_s,loss_window_pct,loss_scale,clipped,skipped
  distill_logits:
    log: [clipped, epoch, examples, grad_dead_pct, grad_mean, grad_norm, grad_std, layer/model.model.layers.0/grad_dead_pct,
      layer/model.model.layers.0/grad_norm, layer/model.model.layers.0/update_ratio, loss, loss_delta_pct, loss_ema, loss_scale,
      loss_window_pct, lr, rank0/compute_ms, rank0/grad_dead_pct, rank0/grad_mean, rank0/grad_norm, rank0/grad_std, rank0/loss,
      rank0/peak_memory_mib, rank0/tokens, skipped, step, step_ms, tokens, tokens_per_s, val/cross_entropy, val/kl, val/loss,
      val/perplexity, val/top1]
    summary: [finished, health.clipped, health.final_loss, health.grad_dead_pct_max, health.grad_dead_pct_mean, health.grad_norm_cv,
      health.grad_norm_max, health.grad_norm_mean, health.grad_norm_median, health.grad_norm_min, health.grad_norm_std,
      health.grad_norm_verdict, health.loss_cv, health.loss_ema, health.loss_verdict, health.skipped, health.start_loss,
      health.step_ms_mean, health.step_ms_p99, health.steps, health.tokens, health.tokens_per_s, step, steps, val.cross_entropy,
      val.kl, val.loss, val.perplexity, val.top1, val_at_start.cross_entropy, val_at_start.kl, val_at_start.loss, val_at_start.perplexity,
      val_at_start.top1]
    csv: step,loss,loss_ema,grad_norm,grad_mean,grad_std,grad_dead_pct,loss_delta_pct,step_ms,lr,tokens,examples,epoch,tokens_per_s,loss_window_pct,loss_scale,clipped,skipped
  sft:
    log: [clipped, epoch, examples, grad_dead_pct, grad_mean, grad_norm, grad_std, layer/model.model.embed_tokens/grad_dead_pct,
      layer/model.model.embed_tokens/grad_norm, layer/model.model.embed_tokens/update_ratio, layer/model.model.layers.0/grad_dead_pct,
      layer/model.model.layers.0/grad_norm, layer/model.model.layers.0/update_ratio, layer/model.model.norm/grad_dead_pct,
      layer/model.model.norm/grad_norm, layer/model.model.norm/update_ratio, loss, loss_delta_pct, loss_ema, loss_scale,
      loss_window_pct, lr, rank0/compute_ms, rank0/grad_dead_pct, rank0/grad_mean, rank0/grad_norm, rank0/grad_std, rank0/loss,
      rank0/peak_memory_mib, rank0/tokens, skipped, step, step_ms, tokens, tokens_per_s, val/loss, val/perplexity]
    summary: [finished, health.clipped, health.final_loss, health.grad_dead_pct_max, health.grad_dead_pct_mean, health.grad_norm_cv,
      health.grad_norm_max, health.grad_norm_mean, health.grad_norm_median, health.grad_norm_min, health.grad_norm_std,
      health.grad_norm_verdict, health.loss_cv, health.loss_ema, health.loss_verdict, health.skipped, health.start_loss,
      health.step_ms_mean, health.step_ms_p99, health.steps, health.tokens, health.tokens_per_s, step, steps, val.loss,
      val.perplexity, val_at_start.loss, val_at_start.perplexity]
    csv: step,loss,loss_ema,grad_norm,grad_mean,grad_std,grad_dead_pct,loss_delta_pct,step_ms,lr,tokens,examples,epoch,tokens_per_s,loss_window_pct,loss_scale,clipped,skipped
  pretrain:
    log: [clipped, epoch, examples, grad_dead_pct, grad_mean, grad_norm, grad_std, layer/model.model.embed_tokens/grad_dead_pct,
      layer/model.model.embed_tokens/grad_norm, layer/model.model.embed_tokens/update_ratio, layer/model.model.layers.0/grad_dead_pct,
      layer/model.model.layers.0/grad_norm, layer/model.model.layers.0/update_ratio, layer/model.model.norm/grad_dead_pct,
      layer/model.model.norm/grad_norm, layer/model.model.norm/update_ratio, loss, loss_delta_pct, loss_ema, loss_scale,
      loss_window_pct, lr, rank0/compute_ms, rank0/grad_dead_pct, rank0/grad_mean, rank0/grad_norm, rank0/grad_std, rank0/loss,
      rank0/peak_memory_mib, rank0/tokens, skipped, step, step_ms, tokens, tokens_per_s, val/bits_per_byte, val/loss,
      val/perplexity]
    summary: [finished, health.clipped, health.final_loss, health.grad_dead_pct_max, health.grad_dead_pct_mean, health.grad_norm_cv,
      health.grad_norm_max, health.grad_norm_mean, health.grad_norm_median, health.grad_norm_min, health.grad_norm_std,
      health.grad_norm_verdict, health.loss_cv, health.loss_ema, health.loss_verdict, health.skipped, health.start_loss,
      health.step_ms_mean, health.step_ms_p99, health.steps, health.tokens, health.tokens_per_s, step, steps, val.bits_per_byte,
      val.loss, val.perplexity, val_at_start.bits_per_byte, val_at_start.loss, val_at_start.perplexity]
    csv: step,loss,loss_ema,grad_norm,grad_mean,grad_std,grad_dead_pct,loss_delta_pct,step_ms,lr,tokens,examples,epoch,tokens_per_s,loss_window_pct,loss_scale,clipped,skipped
