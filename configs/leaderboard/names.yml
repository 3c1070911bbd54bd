# The commit that published.csv and `known` are copied from. published.csv has the mean AUROCs of
# every row of results/*.csv whose Training is CrossEntropy. CombOOD's ImageNet rows are disputed in
# https://github.com/Jingkang50/OpenOOD/issues/307.
snapshot: {source: zjysteven/OpenOOD leaderboard da3f7ea, date: "2026-05-28"}
# The aliases in the board's utils/papers.csv.
known: [OpenMax, MSP, TempScale, ODIN, MDS, MDSEns, RMDS, Gram, EBO, OpenGAN, GradNorm, ReAct, MLS,
        KLM, VIM, KNN, DICE, RankFeat, ASH, SHE, ConfBranch, RotPred, G-ODIN, CSI, ARPL, MOS, VOS,
        LogitNorm, CIDER, NPOS, Cutout, RandAugment, StyleAugment, AugMix, DeepAugment, PixMix,
        RegMixup, OE, UDG, MCD, SSOE, MixOE, GEN, NNGuide, Relation, SCALE, ISH, NAC, PALM, T2FNorm,
        ReweightOOD, fDBD, CombOOD, WeiPer+KLD, OTOD, AdaSCALE-A, AdaSCALE-L, i-ODIN, ASCOOD, NCI,
        OAL, MDS++, RMDS++, CORE]
# Postprocessors whose alias is more than another spelling of their name.
aliases:
  temp_scaling: TempScale
  mds_ensemble: MDSEns
  mds_norm: MDS++
  cod_norm: COD-Norm
  cod_md: COD-MD
# Papers that the board does not list yet.
links:
  ReplicaMedian: https://openreview.net/forum?id=cLj51OYBsh
  SSD: https://openreview.net/forum?id=v5gjXpmR8J
  COD: &cod https://openaccess.thecvf.com/content/ICCV2023/papers/Noh_Simple_and_Effective_Out-of-Distribution_Detection_via_Cosine-based_Softmax_Loss_ICCV_2023_paper.pdf
  COD-Norm: *cod
  COD-MD: *cod
