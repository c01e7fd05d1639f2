# Two pods with eight GPUs each. For more, change completions, parallelism and --nodes.
# It needs a ConfigMap with run.yaml and a ReadWriteMany volume claim, both named ds-dflash.
apiVersion: v1
kind: Service
metadata:
  name: ds-dflash
spec:
  # This gives the first pod the name ds-dflash-0.ds-dflash, from its start.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: ds-dflash
---
# The ranks' ports have no authentication, so only the job's own pods may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ds-dflash
spec:
  podSelector:
    matchLabels: {batch.kubernetes.io/job-name: ds-dflash}
  ingress:
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: ds-dflash}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ds-dflash
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # A node that is lost without notice fails every other pod, and so does each wait for it that times out.
  backoffLimit: 12
  podFailurePolicy:
    rules:
      # SIGTERM to one pod stops all with status 143. They are replaced, and resume.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
  template:
    spec:
      subdomain: ds-dflash
      restartPolicy: Never
      # Time to save, and to upload the checkpoint if output_dir is in an object store.
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: train
          image: ds-dflash # Put the name here under which you have pushed the Dockerfile's image.
          args:
            - train
            - --config=/config/run.yaml
            - --nodes=2
            - --node-rank=$(NODE_RANK)
            - --master-addr=ds-dflash-0.ds-dflash
          workingDir: /work
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: HF_HOME, value: /work/cache/huggingface}
            - {name: DS_DFLASH_CACHE, value: /work/cache/ds_dflash}
          envFrom:
            # For HF_TOKEN, MLFLOW_TRACKING_URI or an object store's keys.
            - secretRef: {name: ds-dflash, optional: true}
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: work, mountPath: /work}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: ds-dflash}
        - name: work
          persistentVolumeClaim: {claimName: ds-dflash}
        # NCCL needs more than a container's 64 MB.
        - name: shared-memory
          emptyDir: {medium: Memory}
