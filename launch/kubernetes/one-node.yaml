# One pod with eight GPUs. It needs a ConfigMap with run.yaml and a volume claim, both named ds-dflash.
apiVersion: batch/v1
kind: Job
metadata:
  name: ds-dflash
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # A pre-empted pod is replaced and resumes, however often that happens.
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
      # An invalid config would only come again.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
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
          args: [train, --config=/config/run.yaml]
          workingDir: /work
          env:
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
