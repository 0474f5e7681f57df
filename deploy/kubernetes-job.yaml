# Probes every GPU of one node: sed s/THE-NODE/gpu-07/ kubernetes-job.yaml | kubectl create -f -
# Set the image, the number of GPUs and the store's claim first.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: trainprint-probe-
  labels:
    app.kubernetes.io/name: trainprint
spec:
  activeDeadlineSeconds: 1800
  ttlSecondsAfterFinished: 604800
  # Only an inconclusive probe is tried again. A fault that comes and goes would pass on a later try.
  backoffLimit: 2
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {containerName: probe, operator: In, values: [1, 2]}
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainprint
    spec:
      # This bypasses the scheduler, so it also reaches a node that is cordoned.
      nodeName: THE-NODE
      tolerations: [{operator: Exists}]
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: probe
          image: your-registry/trainprint
          # A fault of an earlier Job fails this one too, until `trainprint fleet clear` lifts it.
          command: [sh, -c, "trainprint probe device=all; probed=$?; trainprint health --format slurm && exit $probed"]
          terminationMessagePolicy: FallbackToLogsOnError
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: TRAINPRINT_STORE
              value: /store
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 8}
          volumeMounts: [{name: store, mountPath: /store}]
      volumes:
        - name: store
          persistentVolumeClaim: {claimName: trainprint-store}
