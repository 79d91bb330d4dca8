# One sweep on a dedicated Ray cluster, whose GPU workers scale from zero. This file is the template
# of `slutune k8s`, and the base of the ../cluster and ../laptop overlays.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: moe-slu-roberta-trec6
  namespace: slutune
spec:
  # KubeRay inserts this into a shell script, so it must be one command without metacharacters.
  entrypoint: python -m slutune sweep env:SLUTUNE_SPEC --out /shared/results
  backoffLimit: 3  # A retry runs the same command on a new cluster, which resumes the sweep.
  preRunningDeadlineSeconds: 3600
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300  # Longer than the idle time between a sweep's phases.
      securityContext: &container-security
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}  # The head runs the driver but no trials.
      template:
        metadata:
          labels: {app.kubernetes.io/component: ray-head}
          annotations: &no-eviction
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: &image slutune:0.1.0-ray2.61.0
              env:
                - name: SLUTUNE_SPEC
                  value: |
                    name: moe-slu-roberta-trec6
                    method: moe-slu
                    data: {path: trec6}
                    encoders:
                    - {model: FacebookAI/roberta-base, max_tokens: 64}
                    params:
                      lambda: {low: 0.1, high: 0.9}
                      tau: {low: 0.05, high: 1, log: true}
                      gamma: {low: 0.0, high: 4.0}
                      batch_size: 64
                      epochs: 20
                    search: {trials: 32, cohort: 4}
                    resources: {workers: 2, checkpoint_seconds: 300, gpus: 1}
                - {name: SLUTUNE_DATABASE_URL, value: "postgresql://optuna@postgres:5432/optuna"}
                - name: PGPASSWORD
                  valueFrom:
                    secretKeyRef: {name: slutune, key: optuna-database-password}
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: MLFLOW_TRACKING_USERNAME, value: admin}
                - name: MLFLOW_TRACKING_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: slutune, key: mlflow-password}
                # A stopped job gets this long to finish its epoch and save. The default is 3 s.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "100"}
                # Caches Hugging Face models, Stanza models and named data sets across pods.
                - &cache {name: XDG_CACHE_HOME, value: /shared/cache}
              envFrom: &credentials  # For example HF_TOKEN and AWS_ACCESS_KEY_ID.
                - secretRef: {name: slutune-env, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              # Memory includes /dev/shm, which KubeRay mounts. Ray's object store can use 30%.
              # 12Gi is for four concurrent Ray Train cohorts. Add 1.5Gi per additional cohort.
              resources:
                requests: {cpu: 2, memory: 12Gi}
                limits: {memory: 12Gi}
              securityContext: *container-security
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: slutune-shared}
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata:
            labels: {app.kubernetes.io/component: ray-worker}
          spec:
            restartPolicy: Never
            enableServiceLinks: false
            automountServiceAccountToken: false
            securityContext: *pod-security
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                env: [*cache]
                envFrom: *credentials
                resources:
                  requests: &worker {cpu: 4, memory: 32Gi, nvidia.com/gpu: 1}
                  limits: *worker
                securityContext: *container-security
                volumeMounts: *mounts
            volumes: *volumes
  submitterPodTemplate:  # KubeRay's default violates the `restricted` Pod Security level.
    metadata:
      labels: {app.kubernetes.io/component: ray-submitter}
      annotations: *no-eviction
    spec:
      restartPolicy: Never
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: *pod-security
      # The head's node already has the image. Pulling its 6 GB on another node would delay the
      # submission by minutes.
      affinity:
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/component: ray-head}
      containers:
        - name: submitter
          image: *image
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: *container-security
